"""The choices that decide a cohort's speed."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Backend:
    """How a cohort computes. Each choice changes the rounding, so it is recorded before step 0."""

    vectorised: bool = False  # vmap over the members, in place of a loop
    traced: bool = False  # record the tensor operations once; on a GPU, also replay them as a CUDA graph
    compiled: bool = False
    channels_last: bool = False  # the layout in which a CPU convolves fastest
