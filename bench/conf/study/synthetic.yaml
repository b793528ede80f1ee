# Problems with exact L, σ and F*: the ratio against d, a map of who wins, and ‖∇F‖₁ against T. See docs/theory.md.
workloads:
  favours_adagrad: model.family=favours_adagrad data.dimension=16,64,256,1024
  favours_sgd: model.family=favours_sgd data.dimension=16,64,256,1024
  control: model.family=control data.dimension=16,64,256,1024
  nonconvex: model=nonconvex data.dimension=256 steps=16,64,256,1024,4096
  # The noise is as dense as the curvature. Then R₁ = R₂, and the paper's two extremes are corners of the map.
  map_256: >-
    model.curvature_density=0.00390625 model.noise_density=0.00390625
    model.gradient_density=0.00390625,0.015625,0.0625,0.25,1
    model.family=control model.jitter=0 data.dimension=512 steps=1024 probes.count=32
  map_64: >-
    model.curvature_density=0.015625 model.noise_density=0.015625 model.gradient_density=0.00390625,0.015625,0.0625,0.25,1
    model.family=control model.jitter=0 data.dimension=512 steps=1024 probes.count=32
  map_16: >-
    model.curvature_density=0.0625 model.noise_density=0.0625 model.gradient_density=0.00390625,0.015625,0.0625,0.25,1
    model.family=control model.jitter=0 data.dimension=512 steps=1024 probes.count=32
  map_4: >-
    model.curvature_density=0.25 model.noise_density=0.25 model.gradient_density=0.00390625,0.015625,0.0625,0.25,1
    model.family=control model.jitter=0 data.dimension=512 steps=1024 probes.count=32
  map_1: >-
    model.curvature_density=1 model.noise_density=1 model.gradient_density=0.00390625,0.015625,0.0625,0.25,1
    model.family=control model.jitter=0 data.dimension=512 steps=1024 probes.count=32
shared: >-
  model=quadratic data=noise data.examples=2 batch_size=1 steps=4096 probes.count=128 probes.curvature_count=1
  probes.test=ends
optimizers:
  sgd: optim=sgd
  adagrad: optim=adagrad
baseline: sgd
seeds: {tune: 2, compare: 5}
unjudged: [favours_adagrad, favours_sgd, control, nonconvex, map_256, map_64, map_16, map_4, map_1]
