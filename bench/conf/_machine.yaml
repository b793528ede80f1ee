out: null  # the result folder; null: under runs/, named from the config
overwrite: false  # true discards the stored results of the same run, and runs it again
device: auto  # auto, cpu or cuda
compile: auto  # auto (where it repays its time), true or false
save_seconds: 10.0  # between saves of a run in progress
