defaults: [_rule, _self_]
_target_: bench.builtin.optim.adam.Adam
lr: 0.001
betas: [0.9, 0.999]
eps: 1.0e-8
amsgrad: false
