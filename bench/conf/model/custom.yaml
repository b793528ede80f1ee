# Your own model: model._target_ names a function build(spec) that returns an nn.Module.
_target_: ???
