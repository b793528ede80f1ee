"""Settings for a process that is ours alone. The library never applies them to a user's."""

import ctypes
import gc
import os
import platform

import torch

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """Also spare the process two other costs that would come at every step.

    glibc hands each large tensor back to the system, and the next step pays for its pages again.
    The very largest still go back: kept, a large model's blocks of vectors leave holes of several gigabytes.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        for size in (2**25, 2**27):  # an older glibc refuses the second
            mallopt(M_MMAP_THRESHOLD, size)
        mallopt(M_TRIM_THRESHOLD, 2**29)
    gc.freeze()  # nor need the collector walk through torch's million objects again and again
    if not torch.cuda.device_count():
        # Lightning sets this, and then each step of a torch.optim optimizer tries to load NVIDIA's library anew.
        os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)
