# The paper study at half the steps and half the examples, to finish overnight on a laptop.
extends: paper
shared: >-
  steps=500 batch_size=32 data.subset=2048 data.test_subset=1000 probes.count=10 probes.curvature_count=0
  probes.test=ends
