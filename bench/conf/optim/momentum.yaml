defaults: [_rule, _self_]
_target_: bench.builtin.optim.sgd.SGD
lr: 0.03
momentum: 0.9
dampening: 0.0
nesterov: false
