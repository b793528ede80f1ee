defaults: [_selection, _self_]
zipf: 0.0  # label imbalance: class k trains with a share proportional to (k + 1)^-zipf; 0: off
