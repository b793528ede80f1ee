# Your own running text, from data.path.
defaults: [_text, _files, _self_]
_target_: bench.builtin.data.text.load
path: ???  # a UTF-8 file, a folder of them, a table with a line or document in each row, or a hub id
text_column: null  # of a table; null: text
