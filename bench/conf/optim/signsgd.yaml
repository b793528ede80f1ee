defaults: [_rule, _self_]
_target_: bench.builtin.optim.signsgd.SignSGD
lr: 0.001
momentum: 0.0
dampening: 0.0
nesterov: false
