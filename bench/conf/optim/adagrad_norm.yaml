defaults: [_rule, _self_]
_target_: bench.builtin.optim.adagrad_norm.AdaGradNorm
lr: 1.0
eps: 1.0e-8  # the paper's δ
