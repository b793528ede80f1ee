# Each coordinate scaled by L^-1/2, as measured at the start of its own seed.
_target_: bench.engine.basis.equalised
floor: 0.01  # the least L, as a fraction of its mean
examples: null  # for measuring L; null: 256 images or 64 sequences
