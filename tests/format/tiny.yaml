# The study in format-1/study.
workloads:
  cnn: model=cnn model.channels=[1,1] data=digits data.subset=64 data.test_subset=32 steps=20 batch_size=8
shared: probes.count=2 probes.curvature_count=0
seeds: {tune: 1, compare: 2}
grid: {size: 3, limit: 3}
