# Convolutions, each pooled by 2, then dense layers. For images.
_target_: bench.builtin.models.cnn.CNN
channels: [8, 16]  # one convolution for each entry
hidden: []  # widths of the dense layers before the last
kernel: 3  # side of each filter, odd
activation: gelu  # gelu, tanh, silu or relu
pooling: average  # average or max
norm: none  # after each convolution: none, group or batch
dropout: 0.0  # before each dense layer
