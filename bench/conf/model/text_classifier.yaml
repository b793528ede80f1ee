# A transformer encoder with padding masked. For labelled text.
defaults: [_transformer, _self_]
_target_: bench.builtin.models.text_classifier.TextClassifier
