"""Where each parameter lies in a flat vector."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from bench.errors import InputError

NameFilter = str | Sequence[str] | Callable[[str], bool]
Vector = Tensor | Iterable[Tensor]  # flat, or one part for each parameter
COMPILED = "_orig_mod."  # what torch.compile adds to the names of parameters
PIECE = 2**17  # entries of a long vector to work on at once, on a CPU: what is made of them then stays in its cache


@dataclass(frozen=True)
class Layout:
    """The names and shapes of the measured parameters, in order."""

    shapes: dict[str, tuple[int, ...]]

    @classmethod
    def of(cls, parameters: Mapping[str, Tensor]) -> "Layout":
        return cls({name: tuple(parameter.shape) for name, parameter in parameters.items()})

    @cached_property
    def sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self.shapes.values()]

    @property
    def dimension(self) -> int:
        return sum(self.sizes)

    def split(self, flat: Tensor) -> dict[str, Tensor]:
        """Views of (..., d) as (..., *shape), by name."""
        parts = zip(self.shapes.items(), flat.split(self.sizes, -1), strict=True)
        return {name: part.view((*flat.shape[:-1], *shape)) for (name, shape), part in parts}

    def join(self, parts: Iterable[Tensor]) -> Tensor:
        """The inverse of `split`."""
        rows = zip(parts, self.shapes.values(), self.sizes, strict=True)
        return torch.cat([p.reshape(*p.shape[: p.dim() - len(shape)], size) for p, shape, size in rows], -1)

    def differing(self, found: Vector, expected: Vector, tolerance: float, floor: float = 0.0) -> list[str]:
        """The parameters in which two vectors differ by more than `tolerance`, and by more than rounding.

        What is not finite in `expected` cannot be compared, and passes.
        """
        parts = (v.split(self.sizes) if isinstance(v, Tensor) else v for v in (found, expected))
        errors, sizes = torch.stack([_error_and_size(*pair) for pair in zip(*parts, strict=True)]).T
        close = errors <= tolerance * (sizes + 1e-3 * sizes.norm()) + floor
        return [name for name, is_close in zip(self.shapes, close.tolist(), strict=True) if not is_close]


def fresh(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """An empty vector. On a CPU it is from NumPy, which asks Linux for large pages: they are much faster to fill."""
    if device.type != "cpu" or size <= 16 * PIECE:
        return torch.empty(size, dtype=dtype, device=device)
    return torch.from_numpy(np.empty(size * dtype.itemsize, np.uint8)).view(dtype)


def in_pieces(*vectors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Views of the same part of each flat vector. Fresh memory for a large model's whole vector costs more than
    the arithmetic on it."""
    return zip(*(vector.split(PIECE if vector.is_cpu else 128 * PIECE) for vector in vectors), strict=True)


def _error_and_size(found: Tensor, expected: Tensor) -> Tensor:
    pieces = list(in_pieces(found.flatten(), expected.flatten()))
    if found.is_cpu:  # a GPU would have to wait for the answer
        norms = torch.stack([part.norm() for own, right in pieces for part in (own - right, right)])
        norms = norms.double().view(-1, 2).norm(dim=0)
        if float(norms[1]) > 1e-12 and float(norms.sum()) < math.inf:  # no square has left the range of float32
            return norms
    pairs = (torch.where(right.isfinite(), torch.stack([own - right, right]), 0) for own, right in pieces)
    return torch.stack([pair.double().square().sum(1) for pair in pairs]).sum(0).sqrt()


def selected(module: nn.Module, wanted: NameFilter) -> list[str]:
    """A function of the name, or regular expressions of which one must be found in it."""
    patterns = [wanted] if isinstance(wanted, str) else wanted
    passes = patterns if callable(patterns) else lambda name: any(re.search(p, name) for p in patterns)
    names = [name for name, _ in module.named_parameters()]
    if not (chosen := [name for name in names if passes(name.replace(COMPILED, ""))]):
        raise InputError(f"parameters= matches no parameter. Their names begin {', '.join(names[:4])}.")
    return chosen


def is_lazy(module: nn.Module) -> bool:
    """Whether some layer still waits for its first batch to give it a shape."""
    return any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers())))
