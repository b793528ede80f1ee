# SST-2: phrases of film reviews in 2 classes, 67,349 to train. Its 872 validation sentences are the test set.
defaults: [_sentences, _self_]
_target_: bench.builtin.data.sentences.sst2
path: null  # a local copy or a hub id; null: stanfordnlp/sst2
