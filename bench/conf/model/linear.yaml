# Softmax regression on pixels, on a bag of tokens, or on the current token of running text.
_target_: bench.builtin.models.linear.Linear
