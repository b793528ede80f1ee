# A multilayer perceptron on pixels, on a bag of tokens, or on the current token of running text.
_target_: bench.builtin.models.mlp.MLP
hidden: [128, 128]  # widths of the hidden layers
activation: gelu  # gelu, tanh, silu or relu
norm: none  # none or layer
dropout: 0.0  # after each hidden layer
