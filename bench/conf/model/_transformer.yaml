layers: 2  # transformer blocks
width: 64  # features at each position
heads: 4  # attention heads; must divide the width
activation: gelu  # gelu, tanh, silu or relu
dropout: 0.0  # on the embeddings, the attention weights and each residual branch
bias: true  # false removes the biases of all layers and norms
