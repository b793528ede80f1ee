"""The traits of F that need no comparison of gradients: its size, its speed, and the assumptions that it breaks."""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from random import Random
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bench.probes import traits
from bench.probes.batch import rows_in
from bench.probes.binding import Bound
from bench.probes.examples import Block
from bench.probes.fast.shortcuts import cpu_shortcuts
from bench.probes.isolation import generator_states
from bench.probes.objective import Objective
from bench.state import State

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, Random)
KINKS = (
    "relu",
    "rrelu",
    "prelu",
    "leaky_relu",
    "hardtanh",
    "hardswish",
    "hardsigmoid",
    "max_pool",
    "adaptive_max_pool",
)


class Calls(TorchFunctionMode):
    """Note the name of each torch function that runs, and whether any runs under activation checkpointing."""

    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()
        self.checkpointed = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self.names.add(getattr(func, "__name__", ""))
        frame: FrameType | None = sys._getframe()
        while frame and frame.f_code is not Bound.__call__.__code__:
            self.checkpointed |= frame.f_globals.get("__name__") == "torch.utils.checkpoint"
            frame = frame.f_back
        return func(*args, **(kwargs or {}))


def described(objective: Objective, block: Block, normalises: bool) -> Objective:
    """The objective with those traits. `normalises` says whether a BatchNorm uses the statistics of its batch."""
    calls, found = Calls(), objective.traits
    with objective.isolated():
        example_bytes, probed = _example_bytes(objective, block, calls)
        is_fixed = objective.examples.tensors is not None or not objective.augmented
        tabular = objective.trusted or (is_fixed and rows_in(block.read()) == len(block))
        objective = objective.having(tabular=tabular)
        usual = not (found.direct or found.widened or found.stateful or found.random or calls.checkpointed)
        fast = cpu_shortcuts(objective, block, calls.names, example_bytes) if usual else (False, False)
    reasons = {
        traits.BATCH_NORM: normalises,
        traits.RANDOM: found.random,
        traits.UNCUT: not objective.examples.divisible,
        traits.COUPLED: found.coupled,
    }
    caveats = [
        *[reason for reason in reasons if reasons[reason]][:1],
        *([] if found.random else _left_out(objective, block, probed)),
        *[traits.RECTIFIER] * any(name.startswith(KINKS) for name in calls.names),
        *[traits.AUGMENTED] * objective.augmented,
        *objective.examples.caveats,
    ]
    objective = objective.having(example_bytes=example_bytes, recomputes=calls.checkpointed, caveats=tuple(caveats))
    # A checkpoint would run its layers again without our products, and those have no forward mode.
    products = found.products and not (calls.checkpointed or "_make_dual" in calls.names)
    return objective.having(
        channels_last=fast[0], threaded=fast[1], products=products, differentiates="grad" in calls.names
    )


def _left_out(objective: Objective, block: Block, probed: Tensor) -> list[str]:
    """What training does that F does not."""
    state = State() if objective.trusted else objective.function.state()
    if state.hidden:
        return [traits.HIDDEN]
    if objective.traits.stateful and not _is_near(probed, _last_loss(objective, block, 2)[0]):
        return [traits.STATEFUL]
    try:
        trained, drew = _last_loss(objective, block, 1, state, lambda layer: True)
    except Exception:
        return [traits.MODES]
    return [traits.DROPOUT] if drew else [] if _is_near(probed, trained, 1e-3) else [traits.MODES]


def _last_loss(
    objective: Objective, block: Block, count: int, state: State | None = None, modes: Any = None
) -> tuple[Tensor, bool]:
    """Of `count` calls in a row, and whether they drew from a global generator or from one within `state`."""
    spare = objective.at(objective.weights, {name: tensor.clone() for name, tensor in objective.constants.items()})
    private = generators_in(state or State())
    with spare.isolated(modes):
        chunk = spare.read(block)
        with spare.holding() as leaves, spare.widening():
            before = generator_states(spare.home)
            losses = [spare.forward(chunk, leaves).loss.detach() for _ in range(count)]
            return losses[-1], before != generator_states(spare.home) or bool(private.changes())


def generators_in(state: State) -> State:
    return State(generators=[each for each in state.objects if isinstance(each, GENERATORS)])


def _is_near(first: Tensor, second: Tensor, tolerance: float = 1e-6) -> bool:
    return torch.allclose(first, second, tolerance, equal_nan=True)


def _example_bytes(objective: Objective, block: Block, calls: Calls) -> tuple[int, Tensor]:
    """With the batch's loss."""
    chunk, saved = objective.read(block), {}
    with objective.holding(objective.uncopied()) as leaves, objective.widening():
        fixed = {t.untyped_storage().data_ptr() for t in (*leaves.values(), *objective.constants.values())}

        def note(tensor: Tensor) -> Tensor:
            with suppress(RuntimeError):  # a sparse tensor has no storage
                if tensor.untyped_storage().data_ptr() not in fixed:
                    saved[tensor.data_ptr()] = tensor.nbytes
            return tensor.detach()

        try:
            with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
                loss = objective.forward(chunk, leaves, calls).loss
        except RuntimeError:  # torch.func, in a model that uses it, refuses such hooks
            loss = objective.forward(chunk, leaves, calls).loss
            return max(2**16, traits.workspace(objective.device) // chunk.rows), loss.detach()
    return max(64, sum(saved.values()) // chunk.rows), loss.detach()
