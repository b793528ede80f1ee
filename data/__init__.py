"""Sources of data. Each `load` returns a `Dataset`; bad input raises ValueError or OSError."""
