defaults: [_labelled, _self_]
normalize: true  # each channel to mean 0 and variance 1 over the training images; false: pixels in [0, 1]
whiten: false  # replace the pixels by their principal components, each at unit variance
augment: false  # a random crop, and a random flip where that keeps the label
