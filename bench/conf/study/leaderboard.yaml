# Thirteen optimizers on six small workloads, with equal budgets. It needs: pip install '.[optimizers]'
shared: steps=500 schedule=cosine warmup=25 probes=off probes.count=4 probes.spacing=even data.test_subset=2000
workloads:
  fashion_mlp: model=mlp model.hidden=[64,64] data=fashion_mnist data.subset=16384 data.validation=0.04 batch_size=64
  fashion_cnn: model=cnn model.hidden=[32] data=fashion_mnist data.subset=4096 data.validation=0.03 batch_size=32
  cifar_vit: model=vit model.layers=2 model.width=32 data=cifar10 data.subset=4096 data.validation=0.1 batch_size=32
  news_transformer: >-
    model=text_classifier model.layers=1 model.width=32 batch_size=32
    data=ag_news data.vocab_size=2000 data.max_length=32 data.subset=8192 data.validation=0.1
  shakespeare_gpt: >-
    model=gpt model.layers=2 model.width=32 batch_size=16
    data=shakespeare data.subset=4096 data.test_subset=1000 data.validation=0.02
  wikitext_gpt: >-
    model=gpt model.layers=1 model.width=32 model.tied=true batch_size=16
    data=wikitext2 data.vocab_size=1024 data.context=16 data.subset=4096 data.test_subset=1000 data.validation=0.005
metric:
  fashion_mlp: accuracy
  fashion_cnn: accuracy
  cifar_vit: accuracy
  news_transformer: accuracy
  shakespeare_gpt: loss
  wikitext_gpt: loss
# Each searches three decades of its step size and four of its weight decay. All else is its library's default.
optimizers:
  SGD: optim=sgd optim.lr=tag(log,interval(3e-3,3)) optim.weight_decay=tag(log,interval(1e-6,1e-2))
  Momentum: optim=momentum optim.lr=tag(log,interval(1e-3,1)) optim.weight_decay=tag(log,interval(1e-6,1e-2))
  AdaGrad: optim=adagrad optim.lr=tag(log,interval(1e-3,1)) optim.weight_decay=tag(log,interval(1e-6,1e-2))
  RMSprop: optim=rmsprop optim.lr=tag(log,interval(1e-4,0.1)) optim.weight_decay=tag(log,interval(1e-6,1e-2))
  Adam: optim=adam optim.lr=tag(log,interval(1e-4,0.1)) optim.weight_decay=tag(log,interval(1e-6,1e-2))
  AdamW: optim=adamw optim.lr=tag(log,interval(1e-4,0.1)) optim.weight_decay=tag(log,interval(1e-4,1))
  Lion: >-
    optim=custom optim._target_=pytorch_optimizer.Lion
    optim.lr=tag(log,interval(3e-5,0.03)) optim.weight_decay=tag(log,interval(3e-4,3))
  Muon: >-
    optim=custom optim._target_=bench.builtin.muon.build
    optim.lr=tag(log,interval(1e-4,0.1)) optim.weight_decay=tag(log,interval(1e-4,1))
  # As in its paper, the vocabulary's side of an embedding is not preconditioned.
  SOAP: >-
    optim=custom optim._target_=pytorch_optimizer.SOAP optim.max_precondition_dim=1000
    optim.lr=tag(log,interval(1e-4,0.1)) optim.weight_decay=tag(log,interval(1e-4,1))
  # This implementation's steps are at most lr/100, so its ranges are Lion's, scaled by 100.
  Sophia: >-
    optim=custom optim._target_=pytorch_optimizer.SophiaH
    optim.lr=tag(log,interval(3e-3,3)) optim.weight_decay=tag(log,interval(3e-6,0.03))
  Prodigy: >-
    optim=custom optim._target_=prodigyopt.Prodigy optim.safeguard_warmup=true
    optim.lr=tag(log,interval(0.03,30)) optim.weight_decay=tag(log,interval(1e-4,1))
  Schedule-free: >-
    optim=custom optim._target_=schedulefree.AdamWScheduleFree schedule=constant warmup=0 optim.warmup_steps=25
    optim.lr=tag(log,interval(3e-4,0.3)) optim.weight_decay=tag(log,interval(1e-4,1))
  Adafactor: >-
    optim=custom optim._target_=torch.optim.Adafactor
    optim.lr=tag(log,interval(1e-3,1)) optim.weight_decay=tag(log,interval(1e-5,0.1))
baseline: AdamW
tuning: {budget: 16}
seeds: {tune: 1, confirm: 2, compare: 5}
rules: [validation]
loss_rule: false
gradient_rule: false
