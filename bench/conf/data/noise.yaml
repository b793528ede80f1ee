# Fresh Gaussian noise at every step, for model=quadratic and model=nonconvex.
_target_: bench.builtin.data.noise.load
dimension: 64  # d
examples: null  # fixed rows of ±1 for the probes; 2 make σ exact; basis=rotated needs null: twice the dimension
