# Two short fine-tunings, small enough for one core. docs/pretrained.md sets their results beside bench.predict's answers.
shared: steps=60 batch_size=8 data.subset=128 data.test_subset=32 probes=off probes.count=3 probes.test=ends
workloads:
  minilm_lora: >-
    model=pretrained model.name=sentence-transformers/all-MiniLM-L6-v2 model.lora=8 model.lora_layers=[query,value]
    data=sst2 data.max_length=12
  resnet18: model=pretrained model.name=timm/resnet18.a1_in1k model.size=32 data=cifar10
optimizers:
  sgd: optim=sgd
  adagrad: optim=adagrad
  momentum: optim=momentum
  adam: optim=adam
baseline: sgd
pairs: {adam: momentum}
seeds: {tune: 1, confirm: 1, compare: 3}
grid: {size: 5}
gradient_rule: false
