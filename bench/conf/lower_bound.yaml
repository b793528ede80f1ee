defaults:
  - optim: adagrad
  - _self_

dim: 16  # d
eps: 0.05  # ε, at most √(d/32): the optimizer gets ⌊d/(32ε²)⌋ queries to reach ‖∇p‖₁ < ε
shape: null  # of the one parameter, such as [4,4] for an optimizer that needs a matrix; null: [dim]
out: null  # the result folder; null: under runs/, named from the config
overwrite: false  # true discards the stored results of the same replay, and runs it again
