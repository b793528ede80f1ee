# scikit-learn's 8×8 digits: 1,437 to train and 360 to test. No download.
defaults: [_images, _self_]
_target_: bench.builtin.data.digits.load
