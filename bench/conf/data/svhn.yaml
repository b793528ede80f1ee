# SVHN: 32×32 colour house numbers, 73,257 to train and 26,032 to test.
defaults: [_torchvision, _self_]
_target_: bench.builtin.data.vision.svhn
