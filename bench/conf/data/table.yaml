# Your own labelled text, from data.path.
defaults: [_sentences, _self_]
_target_: bench.builtin.data.sentences.table
path: ???  # a CSV, TSV, JSONL or Parquet file, a folder with train and test files, or a hub id
text_column: null  # null: text or sentence
label_column: null  # null: label or labels
