defaults: [_selection, _self_]
context: 32  # tokens in one example
tokens: char  # char or word
vocab_size: 4096  # most token ids; rarer tokens share the last; null: no cap
augment: false  # start each drawn window at a random offset
