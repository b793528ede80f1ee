# What predicts an adaptive method's speed-up? No workload here took part in choosing a predictor.
# docs/predictors.md has the rules.
shared: >-
  probes.count=12 probes.spacing=early probes.curvature_count=0 probes.curvature_examples=1024 probes.test=ends
  probes.extra.rivals._target_=bench.probes.rivals.at_start
workloads:
  # Images.
  fashion_deep: >-
    model=mlp model.hidden=[12,12,12,12] model.activation=tanh
    data=fashion_mnist data.subset=4096 data.test_subset=128 steps=1600 batch_size=16
  fashion_relu_cnn: >-
    model=cnn model.channels=[4,4] model.activation=relu model.pooling=max
    data=fashion_mnist data.subset=512 data.test_subset=128 steps=900 batch_size=8 probes.curvature_examples=256
  fashion_vit: >-
    model=vit model.layers=1 model.width=16 model.heads=2 model.patch=14
    data=fashion_mnist data.subset=2048 data.test_subset=128 steps=900 batch_size=16 probes.curvature_examples=256
  cifar_uncentred: >-
    model=mlp model.hidden=[8] model.norm=layer
    data=cifar10 data.normalize=false data.subset=2048 data.test_subset=128 steps=900 batch_size=32
  cifar_group_cnn: >-
    model=cnn model.channels=[4,4,8] model.norm=group
    data=cifar10 data.subset=256 data.test_subset=128 steps=900 batch_size=4 probes.curvature_examples=256
  cifar_imbalanced: >-
    model=linear
    data=cifar10 data.zipf=1.5 data.subset=1024 data.test_subset=128 steps=400 batch_size=64
  digits_resnet: >-
    model=resnet model.depth=8 model.width=4
    data=digits data.subset=512 data.test_subset=128 steps=400 batch_size=8 probes.curvature_examples=256
  digits_hinge: >-
    problem=custom problem._target_=bench.builtin.problems.mlp
    problem.task=digits problem.hidden=[32] problem.activation=relu problem.loss=hinge problem.scaling=raw steps=900
    batch_size=128
  digits_autoencoder: >-
    problem=custom problem._target_=bench.builtin.problems.mlp
    problem.task=digit_images problem.hidden=[32,8,32] problem.activation=tanh problem.scaling=raw steps=900
    batch_size=32
  patches_autoencoder: >-
    problem=custom problem._target_=bench.builtin.problems.mlp
    problem.task=patches problem.hidden=[16] problem.loss=huber problem.gain=0.1 steps=900 batch_size=16
  # Text.
  shakespeare_bigram: >-
    model=linear
    data=shakespeare data.context=8 data.subset=1024 data.test_subset=128 steps=900 batch_size=32
  shakespeare_tied_gpt: >-
    model=gpt model.layers=2 model.width=16 model.heads=2 model.tied=true
    data=shakespeare data.context=16 data.subset=1024 data.test_subset=128 steps=900 batch_size=4
    probes.curvature_examples=64
  wikitext_mlp: >-
    model=mlp model.hidden=[16]
    data=wikitext2 data.vocab_size=256 data.context=4 data.subset=1024 data.test_subset=128 steps=900 batch_size=16
  wikitext_char_gpt: >-
    model=gpt model.layers=1 model.width=16 model.heads=1 model.bias=false model.activation=relu
    data=wikitext2 data.tokens=char data.vocab_size=48 data.context=8 data.subset=1024 data.test_subset=128 steps=900
    batch_size=32 probes.curvature_examples=256
  pydoc_word_bigram: >-
    model=linear
    data=pydoc data.tokens=word data.vocab_size=128 data.context=4 data.subset=1024 data.test_subset=128 steps=1600
    batch_size=4
  pydoc_recurrent: >-
    problem=custom problem._target_=bench.builtin.problems.recurrent
    problem.task=pydoc problem.width=24 problem.loss=cross_entropy steps=400 batch_size=32
  news_bag: >-
    model=linear
    data=ag_news data.vocab_size=2000 data.max_length=24 data.subset=2048 data.test_subset=128 steps=3600 batch_size=8
  sst2_bag_mlp: >-
    model=mlp model.hidden=[16,16]
    data=sst2 data.vocab_size=1000 data.max_length=12 data.subset=2048 data.test_subset=128 steps=900 batch_size=64
  sst2_char_transformer: >-
    model=text_classifier model.layers=1 model.width=16 model.heads=2
    data=sst2 data.tokens=char data.vocab_size=40 data.max_length=16 data.subset=512 data.test_subset=128 steps=900
    batch_size=16 probes.curvature_examples=256
  # Tables.
  cancer_raw_logistic: >-
    problem=custom problem._target_=bench.builtin.problems.mlp
    problem.task=cancer problem.loss=cross_entropy problem.scaling=raw problem.init=zero steps=1600 batch_size=32
  cancer_hinge: >-
    problem=custom problem._target_=bench.builtin.problems.mlp
    problem.task=cancer problem.hidden=[16] problem.loss=hinge steps=400 batch_size=8
  wine_large_start: >-
    problem=custom problem._target_=bench.builtin.problems.mlp
    problem.task=wine problem.hidden=[16,16] problem.activation=tanh problem.gain=4 steps=900 batch_size=16
  iris_sigmoid: >-
    problem=custom problem._target_=bench.builtin.problems.mlp
    problem.task=iris problem.hidden=[8,8] problem.activation=sigmoid problem.loss=cross_entropy problem.scaling=raw
    steps=1600 batch_size=16
  diabetes_huber: >-
    problem=custom problem._target_=bench.builtin.problems.mlp
    problem.task=diabetes problem.hidden=[32,32] problem.activation=relu problem.loss=huber steps=900 batch_size=64
  # Pictures as functions of the position, and series.
  photo_field: >-
    problem=custom problem._target_=bench.builtin.problems.mlp
    problem.task=photo problem.hidden=[32,32] problem.activation=tanh problem.gain=3 steps=900 batch_size=64
  elevation_field: >-
    problem=custom problem._target_=bench.builtin.problems.mlp
    problem.task=elevation problem.hidden=[16,16,16] problem.loss=huber steps=900 batch_size=256
  elevation_factors: >-
    problem=custom problem._target_=bench.builtin.problems.factorisation
    problem.task=elevation problem.rank=4 problem.examples=4096 steps=900 batch_size=128
  mri_factors: >-
    problem=custom problem._target_=bench.builtin.problems.factorisation
    problem.task=mri problem.rank=8 problem.loss=huber problem.std=0.01 steps=1600 batch_size=16
  membrane_recurrent: >-
    problem=custom problem._target_=bench.builtin.problems.recurrent
    problem.task=membrane problem.init=orthogonal steps=400 batch_size=32
  eeg_linear: problem=custom problem._target_=bench.builtin.problems.mlp problem.task=eeg steps=400 batch_size=128
  # SGD should win: whitened inputs and orthogonal or zero starts leave the curvature even, with little to adapt to.
  digits_white_squared: >-
    problem=custom problem._target_=bench.builtin.problems.mlp
    problem.task=digits problem.scaling=white problem.init=zero steps=400 batch_size=512
  patches_white_linear: >-
    problem=custom problem._target_=bench.builtin.problems.mlp
    problem.task=patches problem.hidden=[64] problem.activation=identity problem.scaling=white problem.init=orthogonal
    problem.examples=1024 steps=400 batch_size=64
  wine_white_orthogonal: >-
    problem=custom problem._target_=bench.builtin.problems.mlp
    problem.task=wine problem.hidden=[13,13] problem.activation=tanh problem.loss=cross_entropy problem.scaling=white
    problem.init=orthogonal steps=400 batch_size=64
  cifar_white_linear: >-
    model=linear
    data=cifar10 data.whiten=true data.subset=1024 data.test_subset=128 steps=400 batch_size=32
  # A million parameters or more.
  fashion_wide: >-
    model=mlp model.hidden=[1280]
    data=fashion_mnist data.subset=2048 data.test_subset=128 steps=900 batch_size=16 probes.curvature_examples=256
  news_wide: >-
    model=mlp model.hidden=[128]
    data=ag_news data.vocab_size=8192 data.max_length=32 data.subset=2560 data.test_subset=128 steps=400 batch_size=32
    probes.curvature_examples=256
datasets:  # of the other workloads, data= names it
  digits: [digits_hinge, digits_autoencoder, digits_white_squared]
  china_photo: [patches_autoencoder, patches_white_linear]
  pydoc: [pydoc_recurrent]
  cancer: [cancer_raw_logistic, cancer_hinge]
  wine: [wine_large_start, wine_white_orthogonal]
  iris: [iris_sigmoid]
  diabetes: [diabetes_huber]
  flower_photo: [photo_field]
  elevation: [elevation_field, elevation_factors]
  mri: [mri_factors]
  membrane: [membrane_recurrent]
  eeg: [eeg_linear]
optimizers:
  sgd: optim=sgd
  adagrad: optim=adagrad
  momentum: optim=momentum
  adam: optim=adam
baseline: sgd
pairs: {adam: momentum}
seeds: {tune: 1, confirm: 2, compare: 4}
gradient_rule: false
race: 100
