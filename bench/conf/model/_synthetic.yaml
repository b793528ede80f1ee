family: favours_adagrad  # favours_adagrad, favours_sgd or control
noise: 0.3  # the size of σ at batch_size=1; 0 for none
jitter: 0.5  # each coordinate starts at its centre times U[1 − jitter, 1 + jitter]
gradient_density: null  # φ(∇F) at the centre, above 1/d and at most 1; null: the family's
noise_density: null  # φ(σ), likewise
curvature_density: null  # φ̃(L), likewise
