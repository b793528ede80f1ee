# Does AdaGrad's advantage appear where the paper predicts? Sized for one GPU; paper_cpu is for a laptop.
shared: >-
  steps=1000 batch_size=32 data.subset=4096 data.test_subset=2000
  probes.count=12 probes.curvature_count=1 probes.curvature_examples=1024 probes.test=ends
workloads:
  # Like the workloads on which H3 was first noticed.
  fashion_linear: model=linear data=fashion_mnist
  fashion_mlp: model=mlp model.hidden=[64,64] data=fashion_mnist
  fashion_cnn: model=cnn data=fashion_mnist
  cifar_mlp_zipf: model=mlp model.hidden=[32,32] data=cifar10 data.zipf=1.0 data.subset=2048
  news_transformer: model=text_classifier model.layers=1 model.width=32 data=ag_news data.vocab_size=2000 data.max_length=32
  shakespeare_gpt: model=gpt model.layers=2 model.width=32 data=shakespeare
  # Unlike them, in model or in data.
  cifar_resnet: model=resnet model.depth=8 model.width=8 data=cifar10 data.subset=2048
  cifar_vit: model=vit model.layers=2 model.width=32 data=cifar10
  digits_mlp: model=mlp model.hidden=[64,64] model.activation=tanh data=digits data.subset=null data.test_subset=null
  sst2_linear: model=linear data=sst2 data.vocab_size=4000 data.max_length=24 data.test_subset=null
  sst2_transformer: >-
    model=text_classifier model.layers=1 model.width=32
    data=sst2 data.vocab_size=2000 data.max_length=24 data.test_subset=null
  wikitext_gpt: model=gpt model.layers=1 model.width=32 model.tied=true data=wikitext2 data.vocab_size=1000 data.context=16
  # The paper's other extreme. Whitening spreads the curvature evenly, while the classes differ in few components.
  whitened_linear: model=linear data=fashion_mnist data.whiten=true probes.curvature_examples=4096
  whitened_mlp: model=mlp model.hidden=[32] model.activation=tanh data=fashion_mnist data.whiten=true probes.curvature_examples=4096
  # Repeats, which are no independent evidence.
  fashion_mlp_long: model=mlp model.hidden=[64,64] data=fashion_mnist steps=4000
  fashion_cnn_long: model=cnn data=fashion_mnist steps=4000
  fashion_mlp_full: model=mlp model.hidden=[64,64] data=fashion_mnist data.subset=null data.test_subset=null
unjudged: [fashion_mlp_long, fashion_cnn_long, fashion_mlp_full]
optimizers:
  sgd: optim=sgd
  adagrad: optim=adagrad
  adagrad_norm: optim=adagrad_norm
baseline: sgd
bases: [plain, rotated, spiked, equalised]
seeds: {tune: 2, compare: 5}
