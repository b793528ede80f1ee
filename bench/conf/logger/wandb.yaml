# Nothing leaves the machine unless you choose this.
name: wandb
entity: null  # null: your default entity
project: adagrad-bench
