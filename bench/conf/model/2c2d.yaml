# DeepOBS's network of two convolutions and two dense layers. For images.
_target_: bench.builtin.models.two_conv_two_dense.TwoConvTwoDense
activation: relu  # relu as published; gelu, tanh or silu make it smooth
pooling: max  # max as published, or average
