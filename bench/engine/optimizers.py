"""Build any optimizer, and drive it as a plain PyTorch loop would."""

from __future__ import annotations

import inspect
import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch._utils import _flatten_dense_tensors
from torch.optim import Optimizer

from bench.config import plugins
from bench.config.settings import Part
from bench.errors import InputError

if TYPE_CHECKING:
    from optim.rule import Rule

FALLBACK_LR = 1e-3

Closure = Callable[[], Tensor]

_printed: set[str] = set()


class Optimizers:
    """The optimizers of one run: usually one, or several that hold different parameters, as Muon and AdamW do."""

    def __init__(self, each: Sequence[Optimizer], closures: bool = True) -> None:
        self.each = list(each)
        self._arguments = [_step_argument(optimizer) if closures else None for optimizer in each]
        # Those whose `zero_grad` is their own, and so may do more than clear the gradients.
        self.clearing = [optimizer for optimizer in each if type(optimizer).zero_grad is not Optimizer.zero_grad]

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.each for group in optimizer.param_groups]

    def scale_lr(self, factor: float) -> None:
        for group in self.param_groups:
            group["lr"] = group.setdefault("initial_lr", group["lr"]) * factor

    def step(self, closure: Closure) -> None:
        """`closure` sets the gradients and returns the loss."""
        self.follow(closure(), closure)

    def follow(self, loss: Tensor, closure: Closure, spared: bool = True) -> None:
        """Step on gradients that are in place already, and that came with this loss.

        The closure is `spared` an optimizer's first call, if that would only give the same gradients again.
        """
        for optimizer, argument in zip(self.each, self._arguments, strict=True):
            if argument is None:
                optimizer.step()
                continue
            again = _only_if_needed(closure, loss, optimizer) if spared else closure
            given = loss if argument.name == "loss" else again
            if argument.name == "closure" and argument.kind is not argument.POSITIONAL_ONLY:
                optimizer.step(closure=given)  # type: ignore[arg-type]
            else:
                optimizer.step(given)  # type: ignore[arg-type]


def rule_of(part: Part) -> Rule | None:
    """The update rule that a part names, if it names one: a class that can move many runs in one call."""
    target = plugins.resolve("optim", part.target)
    return plugins.build("optim", part) if all(hasattr(target, name) for name in ("direction", "optimizer")) else None


def usual_lr(part: Part) -> float | None:
    """The centre of a custom optimizer's grid, or None if it takes no step size. A subclass may pass it on unnamed."""
    if rule_of(part):
        return FALLBACK_LR
    target = plugins.resolve("optim", part.target)
    for owner in getattr(target, "__mro__", [target]):
        parameters = inspect.signature(owner).parameters
        if "lr" in parameters or not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            return _default_lr(owner)
    return FALLBACK_LR


def build_optimizer(part: Part, lr: float | None, parameters: dict[str, nn.Parameter]) -> Optimizers:
    if rule := rule_of(part):
        return Optimizers([rule.optimizer(parameters.values(), FALLBACK_LR if lr is None else lr)], closures=False)
    target = plugins.resolve("optim", part.target)
    lr = _default_lr(target) if lr is None else lr
    given = list(parameters.values() if inspect.isclass(target) else parameters.items())
    with _printing_once():
        built = plugins.build("optim", replace(part, options=part.options | ({} if lr is None else {"lr": lr})), given)
    each = built if isinstance(built, (list, tuple)) and built else [built]
    for optimizer in each:
        if not isinstance(optimizer, Optimizer):
            raise InputError(f"{part.target} gave a {type(optimizer).__name__}, not a torch.optim.Optimizer.")
        if callable(train := getattr(optimizer, "train", None)):
            train()
    return Optimizers(each)


def has_overflowed(grads: Iterable[Tensor | None]) -> bool:
    """Whether a gradient is too large to be squared. If an optimizer then fails, its run has diverged."""
    return not all(grad.detach().to_dense().square().sum().isfinite() for grad in grads if grad is not None)


def flattened(parameters: Iterable[Tensor]) -> Tensor:
    """A copy of their values as one vector."""
    values = [parameter.data for parameter in parameters]
    return _flatten_dense_tensors(values) if len(values) > 1 else (values or [torch.empty(0)])[0].flatten().clone()


@contextmanager
def _printing_once() -> Iterator[None]:
    """Some optimizers print a line when they are built, and a sweep builds hundreds."""
    try:
        with redirect_stdout(text := io.StringIO()):
            yield
    finally:
        if text.getvalue() not in _printed:
            _printed.add(text.getvalue())
            print(text.getvalue(), end="")


def _default_lr(target: Callable[..., Any]) -> float | None:
    parameter = inspect.signature(target).parameters.get("lr")
    if parameter is None or parameter.default is None:
        return None
    return float(parameter.default) if isinstance(parameter.default, (int, float)) else FALLBACK_LR


def _step_argument(optimizer: Optimizer) -> inspect.Parameter | None:
    """The argument of `step` that takes the closure or the loss. One with a default of its own is an option."""
    parameters = inspect.signature(optimizer.step).parameters
    first = parameters.get("closure") or next(iter(parameters.values()), None)
    return first if first and first.default in (None, first.empty) and first.kind is not first.VAR_KEYWORD else None


def _only_if_needed(closure: Closure, loss: Tensor, optimizer: Optimizer) -> Closure:
    """Most optimizers begin by calling their closure. That first call is free, unless they have moved anything."""
    parameters = [p for group in optimizer.param_groups for p in group["params"]]

    def gradients() -> list[Any]:
        return [grad if (grad := p.grad) is None else (id(grad), grad._version) for p in parameters]

    with torch._C.DisableTorchFunction():  # a mode that watches the optimizer must not take our calls for its
        unused, unmoved, grads = [loss], _watched(parameters), gradients()

    def again() -> Tensor:
        known = unused.pop() if unused else None
        with torch._C.DisableTorchFunction():
            if known is not None and gradients() == grads and unmoved():
                return known
        with torch.enable_grad():
            return closure()

    return again


def _watched(parameters: Sequence[Tensor]) -> Callable[[], bool]:
    """A function that says whether these still have their present values."""

    def memories() -> list[Any]:
        return [p.data.numpy().data for p in parameters]

    if all(p.is_cpu and p.dtype in (torch.float32, torch.float64) for p in parameters):
        # Bytes compare several times as fast as tensors, and without handing over the interpreter's lock.
        copies = [bytearray(memory) for memory in memories()]
        return lambda: all(
            copy == (now if now.c_contiguous else bytes(now)) for copy, now in zip(copies, memories(), strict=True)
        )
    before = flattened(parameters).nan_to_num_()
    return lambda: torch.equal(flattened(parameters).nan_to_num_(), before)
