defaults: [_rule, _self_]
_target_: bench.builtin.optim.sgd.SGD
lr: 0.1
momentum: 0.0
dampening: 0.0
nesterov: false
