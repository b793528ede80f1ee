# The text of Python's own help(), as running text. No download.
defaults: [_text, _self_]
_target_: bench.builtin.data.python_docs.load
