"""How large each coordinate's minibatch gradient and its noise are, from plain autograd and two vectors of sums."""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import astuple, dataclass, replace
from functools import partial
from statistics import fmean

import torch
from torch import Tensor, nn

from bench import progress, signals
from bench.engine.batches import Batches, Stream
from bench.errors import InputError
from bench.prediction.start import Start
from bench.probes.layout import COMPILED
from bench.problem import Batch, one_number

GRADIENTS = 64
PART = 32  # examples in a minibatch, where training takes full batches
ROUNDING = 1e-6  # of the typical size. A smaller gradient is zero but for rounding, as that of attention's key bias
LEAST_NOISE = 1e-3  # the share of a squared mean gradient that counts as variance, so that there always is some


@dataclass(frozen=True)
class Sizes:
    """Sums over some coordinates of sᵢ = √(mean of gᵢ²), and of gᵢ's standard deviation σᵢ.

    A coordinate that got no gradient is left out: nothing shows that any optimizer would move it.
    """

    parameters: int  # with those that are left out
    used: int
    total: float  # Σsᵢ
    squares: float  # Σsᵢ²
    noise_roots: float  # Σ√σᵢ
    noise_squares: float  # Σσᵢ²

    @classmethod
    def of(cls, parts: Iterable["Sizes"]) -> "Sizes":
        return cls(*map(sum, zip(*map(astuple, parts), strict=True)))

    @property
    def rms(self) -> float:
        return math.sqrt(self.squares / self.used)

    @property
    def spread(self) -> float:
        """φ(s)^−½, the root mean square of s over its mean: 1 if all are alike, and √d for one spike."""
        return self.rms * self.used / self.total

    @property
    def noise_spread(self) -> float:
        """The root mean square of σ over (mean of √σ)², which gives the quiet coordinates more weight."""
        return math.sqrt(self.noise_squares / self.used) / (self.noise_roots / self.used) ** 2


@dataclass(frozen=True)
class Scales:
    loss: float  # the mean over the batches
    by_parameter: dict[str, Sizes]
    waiting: tuple[str, ...]  # tensors that the loss uses, but whose gradient is all zero, as LoRA's A is while B is 0
    skipped: int  # batches whose loss is not finite

    @property
    def whole(self) -> Sizes:
        return Sizes.of(self.by_parameter.values())


def measure_scales(start: Start) -> Scales:
    """Full batches have no noise to measure, so minibatches stand in for them if the model takes those."""
    batches = start.task.batches
    if batches.sampling == "full" and batches.size > PART:
        with suppress(RuntimeError, ValueError, IndexError, AssertionError):  # as from a graph that needs all its nodes
            return _scales(start, replace(batches, size=PART, sampling="replacement"))
    return _scales(start, batches)


def _scales(start: Start, batches: Batches) -> Scales:
    means: dict[str, Tensor] = {}
    squares: dict[str, Tensor] = {}
    losses = []
    with start.run("sgd", 1.0, start.task.total_steps) as task:
        task.loss = partial(_checked, task.loss)
        for step in progress.track(range(GRADIENTS), "gradients", GRADIENTS, "batches"):
            signals.check()
            task.steps_done, batch = step, batches.at(step)
            batches.seed_generators(step, Stream.FORWARD)
            if not math.isfinite(loss := float(task.differentiate(batch).detach())):
                continue  # as on a batch whose labels are all ignored
            losses.append(loss)
            for name, parameter in task.moved.items():
                if parameter.grad is not None:
                    grad = parameter.grad.to_dense().to(torch.promote_types(parameter.dtype, torch.float32))
                    if name not in means:
                        means[name], squares[name] = torch.zeros_like(grad), torch.zeros_like(grad)
                    means[name].add_(grad)
                    squares[name].addcmul_(grad, grad)
    if 2 * len(losses) < GRADIENTS:
        raise InputError(f"The loss at the start is finite on only {len(losses)} of {GRADIENTS} batches.")
    floor, found = _floor(squares), {}
    for name, size in zip(task.layout.shapes, task.layout.sizes, strict=True):
        sums = (means[name], squares[name]) if name in means else (torch.zeros(0),) * 2
        found[name.replace(COMPILED, "")] = _sizes(size, *sums, floor, len(losses))
    waiting = tuple(name for name, part in squares.items() if not part.any())
    return Scales(fmean(losses), found, waiting, GRADIENTS - len(losses))


def _checked(loss: Callable[[nn.Module, Batch], Tensor], model: nn.Module, batch: Batch) -> Tensor:
    if not (found := one_number(loss(model, batch))).requires_grad:
        raise InputError("The loss does not depend on any trainable parameter.")
    return found


def _floor(squares: Mapping[str, Tensor]) -> float:
    """The sum of squares up to which a coordinate has got no gradient."""
    totals = {name: float(part.sum(dtype=torch.float64)) for name, part in squares.items()}
    if overflowed := [name for name, total in totals.items() if not math.isfinite(total)]:
        raise InputError(f"The gradient of {overflowed[0]} is not finite at the start, or too large to be squared.")
    if not sum(totals.values()):
        raise InputError("Every gradient is zero at the start, so no optimizer would move. Use other initial weights.")
    return ROUNDING**2 * sum(totals.values()) / sum(int(part.count_nonzero()) for part in squares.values())


def _sizes(parameters: int, sums: Tensor, squares: Tensor, floor: float, batches: int) -> Sizes:
    used = squares > floor
    squares = squares[used].div_(batches)
    variances = squares - (1 - LEAST_NOISE) * sums[used].div_(batches).square_()
    terms = squares.sqrt(), squares, variances.clamp_(min=0).pow(0.25), variances
    return Sizes(parameters, len(squares), *(float(term.sum()) for term in terms))
