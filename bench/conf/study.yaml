defaults:
  - launcher: local
  - logger: none
  - _machine
  - _self_

study: quick  # leaderboard, quick, synthetic, dials, predictors, holdout, pretrained, paper, paper_cpu, or your own file
dry_run: false  # true prints the number of runs and an estimate of time and disk, or SLURM's scripts, and trains nothing
status: false  # true shows which conditions are done, running, pending, failed or missing, and changes nothing
