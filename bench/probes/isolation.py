"""Contexts in which a probe can run a model without changing the run that it belongs to."""

import random
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase


def generator_states(device: torch.device) -> dict[str, Any]:
    """The global generators of Python, NumPy and torch, as plain values that compare and store safely."""
    name, key, *rest = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": (name, np.asarray(key).tolist(), *rest),
        "torch": torch.get_rng_state().tolist(),
        "cuda": torch.cuda.get_rng_state(device).tolist() if device.type == "cuda" else None,
    }


def restore_generators(device: torch.device, states: dict[str, Any]) -> None:
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(torch.from_numpy(np.array(states["torch"], dtype=np.uint8)))
    if device.type == "cuda":
        torch.cuda.set_rng_state(torch.tensor(states["cuda"], dtype=torch.uint8), device)


@contextmanager
def own_randomness(device: torch.device, seed: int = 0) -> Iterator[None]:
    """Seed the global generators, and put them back afterwards."""
    states = generator_states(device)
    try:
        seed_generators(device, seed)
        yield
    finally:
        restore_generators(device, states)


def seed_generators(device: torch.device, seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)


@contextmanager
def tensor_float(allowed: bool) -> Iterator[None]:
    """Allow or forbid float32 products of reduced precision, such as TF32."""
    backends: Any = torch.backends
    switches = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    if not allowed:  # a CPU's reduced precision is never ours to turn on
        switches += [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
    # Only the switches that differ are set: torch objects when its two ways to set them are mixed.
    changed = [(s, s.fp32_precision) for s in switches if (s.fp32_precision in ("tf32", "bf16")) != allowed]
    # Lightning reads the older switch when it starts on a GPU, and fails if that contradicts the newer.
    older = allowed and any(switch is backends.cuda.matmul for switch, _ in changed)
    try:
        if older:
            backends.cuda.matmul.allow_tf32 = True
        for switch, _ in changed:
            switch.fp32_precision = "tf32" if allowed else "ieee"
        yield
    finally:
        if older:
            backends.cuda.matmul.allow_tf32 = False
        for switch, before in changed:
            switch.fp32_precision = before


def uses_batch_statistics(layer: nn.Module) -> bool:
    return isinstance(layer, _BatchNorm) and (layer.training or layer.running_mean is None)


def scalars_of(layer: nn.Module) -> dict[str, float]:
    """The state that a layer keeps outside tensors: its mode, and perhaps a count of its calls."""
    return {name: value for name, value in vars(layer).items() if type(value) in (bool, int, float)}


def _reset_scalars(layer: nn.Module, before: dict[str, float]) -> None:
    for name in scalars_of(layer).keys() - before.keys():
        if hasattr(type(layer), name):  # it began as the class's default
            del vars(layer)[name]
    vars(layer).update(before)


@contextmanager
def isolated(module: nn.Module, device: torch.device) -> Iterator[None]:
    """Full precision, no dropout or compilation, our own random stream. Batch and instance norms keep their mode."""
    with ExitStack() as stack:
        stack.enter_context(own_randomness(device))
        stack.enter_context(tensor_float(False))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autocast(device.type, enabled=False))
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "There is a performance drop")  # vmap's, which the user cannot mend
        if "torch._dynamo" in sys.modules:  # otherwise nothing is compiled, and importing it takes seconds
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for layer in module.modules():
            if isinstance(layer, nn.SyncBatchNorm):  # it would wait for ranks that are not probing
                vars(layer)["forward"] = partial(_BatchNorm.forward, layer)
                stack.callback(vars(layer).pop, "forward")
            if isinstance(layer, nn.RNNBase):  # cuDNN's has no backward in eval mode, and no double backward
                stack.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
                torch.backends.cudnn.enabled = False
            stack.callback(_reset_scalars, layer, scalars_of(layer))
            layer.training = layer.training and isinstance(layer, _NormBase)
        yield


@contextmanager
def unfused_attention() -> Iterator[None]:
    """Fused attention has no double backward, no forward mode and, on a CPU, no batching rule."""
    with sdpa_kernel(SDPBackend.MATH):
        yield
