# A diagonal quadratic with exact L, σ and F*. For data=noise.
defaults: [_synthetic, _self_]
_target_: bench.builtin.models.synthetic.Quadratic
