choices:
  model: cnn
  data: digits
  optim: adagrad
  basis: plain
model:
  _target_: bench.builtin.models.cnn.CNN
  channels:
  - 2
  hidden: []
  kernel: 3
  activation: gelu
  pooling: average
  norm: none
  dropout: 0.0
data:
  _target_: bench.builtin.data.digits.load
  subset: 64
  test_subset: 32
  validation: 0.0
  seed: 0
  zipf: 0.0
  normalize: true
  whiten: false
  augment: false
optim:
  _target_: bench.builtin.optim.adagrad.AdaGrad
  weight_decay: 0.0
  decay_on: all
  maximize: false
  eps: 1.0e-08
  lr_decay: 0.0
  initial_accumulator_value: 0.0
  lr: 0.1
basis:
  _target_: bench.engine.basis.plain
seed: 0
steps: 20
batch_size: 8
sampling: replacement
precision: float32
schedule: constant
warmup: 0
floor: 0.0
clip: null
probes:
  gradient: true
  noise: true
  curvature: true
  every: null
  count: 2
  spacing: even
  examples: null
  curvature_count: null
  curvature_examples: null
  gap: 0.05
  budget: 2000
  warm: false
  test: all
  save: ends
