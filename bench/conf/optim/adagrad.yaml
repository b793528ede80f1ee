defaults: [_rule, _self_]
_target_: bench.builtin.optim.adagrad.AdaGrad
lr: 0.1
eps: 1.0e-8  # the paper's δ. Never tune it: with a large δ, AdaGrad is SGD
lr_decay: 0.0
initial_accumulator_value: 0.0
