weight_decay: 0.0
decay_on: all  # or matrices: spare biases and gains
maximize: false
