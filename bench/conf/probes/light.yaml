# No curvature. On a larger training set, gradient and noise are estimates.
defaults: [default, _self_]
curvature: false
examples: 4096
