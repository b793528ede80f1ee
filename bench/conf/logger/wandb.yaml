# Nothing leaves the machine unless you choose this.
name: wandb
entity: null  # null: your default entity
project: adagrad-bench
timeout: 60  # seconds without an answer after which W&B is given up; the results stay in their folder
