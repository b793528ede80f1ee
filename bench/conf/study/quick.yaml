# A first look, in a few minutes on a laptop, with no download. Too few workloads for a verdict.
workloads:
  mlp: model=mlp model.hidden=[32,32] data=digits
  cnn: model=cnn data=digits
  gpt: >-
    model=gpt model.layers=1 model.width=16 model.heads=2
    data=pydoc data.context=16 data.subset=512 data.test_subset=256 batch_size=16
shared: steps=400 probes.count=10 probes.curvature_count=1
optimizers:
  sgd: optim=sgd
  adagrad: optim=adagrad
baseline: sgd
bases: [plain, rotated]
seeds: {tune: 2, compare: 5}
