# A residual network in three stages, ResNet-20 by default. For images.
_target_: bench.builtin.models.resnet.ResNet
depth: 20  # 6n + 2 layers
width: 16  # channels of the first stage; each later stage doubles them
norm: group  # group or batch
activation: gelu  # gelu, tanh, silu or relu
