_target_: bench.engine.basis.plain
