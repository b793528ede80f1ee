# Your own images, from data.path.
defaults: [_images, _files, _self_]
_target_: bench.builtin.data.images.load
path: ???  # a folder with a folder for each class, Parquet files, or a hub id
size: 32  # each image is scaled and cropped to a square of this side
flip: false  # let augmentation mirror images; only where that keeps the label
image_column: null  # of a table; null: image or img
label_column: null  # of a table; null: label, labels or fine_label
