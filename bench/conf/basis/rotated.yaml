# A fixed random orthogonal map.
_target_: bench.engine.basis.rotated
seed: 0
