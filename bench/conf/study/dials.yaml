# The paper's three conditions, each moved alone, and some dials on the network itself. docs/dials.md has the design.
workloads:
  mlp: model=mlp model.hidden=[32] data=digits data.subset=128 data.test_subset=128
  cnn: model=cnn data=digits data.subset=128 data.test_subset=128
  gpt: model=gpt model.layers=1 model.width=16 model.heads=2 data=pydoc data.context=16 data.subset=32 data.test_subset=32
shared: steps=400 batch_size=full probes.each_step=true probes.count=4 probes.curvature_count=0 probes.test=ends
dials:
  # Constructed problems. The first three get verdicts.
  curvature: extra.curvature=32768,4096,512,64,8,1.05
  gradient: extra.curvature=32768 extra.gradient=1,4,16,64,256,1024
  noise: noise.kappa=0.1 noise.coordinates=1875,375,75,15,3
  curvature_small_delta: extra.curvature=32768,4096,512,64,8,1.05 optim.eps=1e-12
  # The network alone.
  batch_size: batch_size=4,12,32,full probes.each_step=false probes.count=16
  spike: basis=spiked basis.scale=1,7,45,300
  rotation: basis=rotated basis.fraction=0.1,0.5,1.0
  zipf: data.zipf=0.0,0.5,1.0,2.0 only=[mlp,cnn]
  placebo: basis=plain,permuted
optimizers:
  sgd: optim=sgd
  adagrad: optim=adagrad
baseline: sgd
seeds: {tune: 2, confirm: 2, compare: 6}
