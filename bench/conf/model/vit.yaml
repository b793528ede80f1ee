# A vision transformer. For images.
defaults: [_transformer, _self_]
_target_: bench.builtin.models.vit.ViT
patch: null  # side of a patch in pixels; null: the largest that gives at least 4×4 patches
