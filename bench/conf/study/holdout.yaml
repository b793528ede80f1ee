# The test of bench.predict: 20 workloads on 20 datasets. None took part in choosing or fitting its formula.
# Sizes and lengths were set from timed steps alone. docs/predict.md has the result.
extends: predictors
shared: probes=off probes.count=12 probes.spacing=early probes.test=ends
workloads:
  # Datasets that no other study has.
  portrait_white: >-
    problem=custom problem._target_=bench.builtin.problems.mlp problem.examples=1024
    problem.task=portrait problem.hidden=[32] problem.activation=tanh problem.scaling=white problem.init=orthogonal
    steps=400 batch_size=128
  logo_field: >-
    problem=custom problem._target_=bench.builtin.problems.mlp problem.examples=1024
    problem.task=logo problem.hidden=[24,24] problem.activation=relu steps=1600 batch_size=32
  coast_factors: >-
    problem=custom problem._target_=bench.builtin.problems.factorisation
    problem.task=coast problem.rank=6 problem.std=0.3 steps=900 batch_size=32
  stocks_raw_linear: >-
    problem=custom problem._target_=bench.builtin.problems.mlp problem.examples=1024
    problem.task=stocks problem.scaling=raw problem.loss=huber steps=2500 batch_size=16
  source_window_mlp: >-
    problem=custom problem._target_=bench.builtin.problems.mlp
    problem.task=source problem.hidden=[24] problem.activation=tanh problem.loss=cross_entropy problem.embedding=4
    problem.examples=2048 steps=900 batch_size=16
  names_recurrent: >-
    problem=custom problem._target_=bench.builtin.problems.recurrent problem.examples=1024
    problem.task=class_names problem.loss=cross_entropy problem.width=16 steps=900 batch_size=16
  unicode_categories: >-
    problem=custom problem._target_=bench.builtin.problems.mlp problem.examples=1024
    problem.task=unicode problem.loss=cross_entropy steps=400 batch_size=64
  # Images.
  fashion_dropout: >-
    model=mlp model.hidden=[192] model.activation=relu model.dropout=0.1
    data=fashion_mnist data.zipf=1.0 data.subset=1024 data.test_subset=64 steps=400 batch_size=16
  cifar_small_vit: >-
    model=vit model.layers=1 model.width=12 model.heads=1 model.patch=16
    data=cifar10 data.subset=512 data.test_subset=64 steps=900 batch_size=8
  digits_batch_cnn: >-
    model=cnn model.channels=[4] model.hidden=[16] model.norm=batch
    data=digits data.subset=512 data.test_subset=64 steps=400 batch_size=16
  # Text.
  shakespeare_word_mlp: >-
    model=mlp model.hidden=[8] model.norm=layer
    data=shakespeare data.tokens=word data.vocab_size=200 data.context=2 data.subset=1024 data.test_subset=64 steps=900
    batch_size=8
  wikitext_char_bigram: >-
    model=linear
    data=wikitext2 data.tokens=char data.vocab_size=48 data.context=4 data.subset=2048 data.test_subset=64 steps=900
    batch_size=16
  pydoc_word_gpt: >-
    model=gpt model.layers=1 model.width=16 model.heads=2
    data=pydoc data.tokens=word data.vocab_size=96 data.context=8 data.subset=512 data.test_subset=64 steps=900
    batch_size=8
  news_small_transformer: >-
    model=text_classifier model.layers=1 model.width=16 model.heads=1
    data=ag_news data.vocab_size=1500 data.max_length=12 data.subset=1024 data.test_subset=64 steps=400 batch_size=8
  sst2_bag: >-
    model=linear
    data=sst2 data.vocab_size=3000 data.max_length=16 data.subset=2048 data.test_subset=64 steps=1600 batch_size=32
  # Tables and series.
  cancer_white_logistic: >-
    problem=custom problem._target_=bench.builtin.problems.mlp
    problem.task=cancer problem.loss=cross_entropy problem.scaling=white steps=900 batch_size=256
  wine_raw_mlp: >-
    problem=custom problem._target_=bench.builtin.problems.mlp
    problem.task=wine problem.hidden=[12] problem.activation=gelu problem.loss=cross_entropy problem.scaling=raw
    problem.gain=0.1 steps=900 batch_size=32
  iris_deep_hinge: >-
    problem=custom problem._target_=bench.builtin.problems.mlp
    problem.task=iris problem.hidden=[12,12,12] problem.activation=tanh problem.loss=hinge steps=400 batch_size=4
  diabetes_sigmoid: >-
    problem=custom problem._target_=bench.builtin.problems.mlp
    problem.task=diabetes problem.hidden=[24] problem.activation=sigmoid steps=1600 batch_size=16
  eeg_wide: >-
    problem=custom problem._target_=bench.builtin.problems.mlp
    problem.task=eeg problem.hidden=[96] problem.activation=relu problem.gain=2 steps=400 batch_size=32
datasets:  # of the other workloads, data= names it
  portrait: [portrait_white]
  logo: [logo_field]
  coast: [coast_factors]
  stocks: [stocks_raw_linear]
  source: [source_window_mlp]
  class_names: [names_recurrent]
  unicode: [unicode_categories]
  cancer: [cancer_white_logistic]
  wine: [wine_raw_mlp]
  iris: [iris_deep_hinge]
  diabetes: [diabetes_sigmoid]
  eeg: [eeg_wide]
