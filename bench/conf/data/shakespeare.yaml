# Tiny Shakespeare, 1.1 million characters of running text. The last 10% is the test set.
defaults: [_text, _files, _self_]
_target_: bench.builtin.data.text.shakespeare
path: null  # a local copy of input.txt; null: download it
