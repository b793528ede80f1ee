# CIFAR-100: 32×32 colour photographs in 100 classes, 50,000 to train and 10,000 to test.
defaults: [_torchvision, _self_]
_target_: bench.builtin.data.vision.cifar100
