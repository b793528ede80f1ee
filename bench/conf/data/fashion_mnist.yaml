# Fashion-MNIST: 28×28 grey clothes in 10 classes, 60,000 to train and 10,000 to test.
defaults: [_torchvision, _self_]
_target_: bench.builtin.data.vision.fashion_mnist
