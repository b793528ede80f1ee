defaults: [_images, _files, _self_]
root: null  # torchvision's folder, which is downloaded into if need be; null: under the cache
path: null  # another copy: a hub id, Parquet files, or a folder for each class
