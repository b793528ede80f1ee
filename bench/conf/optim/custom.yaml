# A torch.optim.Optimizer, or a function (named_parameters, lr) that builds one. Arguments: +optim.name=value
_target_: ???
lr: null  # null: the optimizer's own default, or 0.001 if it has none
