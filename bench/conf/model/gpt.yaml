# A transformer decoder that predicts the next token. For running text.
defaults: [_transformer, _self_]
_target_: bench.builtin.models.gpt.GPT
tied: false  # true uses the token embedding as the output layer
