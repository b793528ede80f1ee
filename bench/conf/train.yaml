defaults:
  - model: cnn
  - data: digits
  - problem: none
  - optim: adagrad
  - basis: plain
  - probes: default
  - logger: none
  - _machine
  - _self_

steps: 1000  # 0 measures the start alone
examples: null  # in place of steps: train on so many examples, whatever the batch size
batch_size: 32  # or full: every step takes the whole training set
seed: 0  # of the initial weights and of the batches
sampling: replacement  # or shuffle
precision: float32  # float32, float64, or tf32: float32 with faster, coarser products on a GPU
schedule: constant  # constant, cosine or inverse_sqrt
warmup: 0  # steps over which the step size rises from 0
floor: 0.0  # the fraction of the step size that a schedule decays to
clip: null  # the largest 2-norm of a gradient
noise:
  kappa: null  # add Gaussian noise to the gradient, with this κ at the start; null: none
  coordinates: null  # how many of the optimizer's coordinates get it; null: all
