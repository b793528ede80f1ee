# WikiText-2, 2 million words of running text.
defaults: [_text, _files, _self_]
_target_: bench.builtin.data.text.wikitext2
path: null  # a local copy or a hub id; null: Salesforce/wikitext:wikitext-2-v1
tokens: word  # char, or word for the corpus's own tokens
