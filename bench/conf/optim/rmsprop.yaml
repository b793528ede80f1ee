defaults: [_rule, _self_]
_target_: bench.builtin.optim.rmsprop.RMSprop
lr: 0.001
alpha: 0.99
eps: 1.0e-8
momentum: 0.0
centered: false
