# Loss and held-out metrics only.
defaults: [default, _self_]
gradient: false
noise: false
curvature: false
