subset: null  # training examples, chosen at random; null: all
test_subset: null  # test examples, chosen at random; null: all
validation: 0.0  # fraction of the training examples held out for validation, before the subset is chosen
seed: 0  # fixes those choices, apart from the run's seed
