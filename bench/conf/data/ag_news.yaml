# AG News: news items in 4 classes, 120,000 to train and 7,600 to test.
defaults: [_sentences, _self_]
_target_: bench.builtin.data.sentences.ag_news
path: null  # a local copy or a hub id; null: fancyzhx/ag_news
