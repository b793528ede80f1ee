# A few random coordinates, scaled up.
_target_: bench.engine.basis.spiked
fraction: 0.01
scale: 10.0
seed: 0
