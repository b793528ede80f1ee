"""Try a stranger's code, to learn whether a cohort would train it exactly as a plain loop does.

Results are compared where they can be. But a constraint or a branch may first act late in a run, so whatever could
hide one is ruled out too: a model in a cohort is a function of its tensors and its batch, and of nothing else.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch._C import _functorch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from bench.engine.basis import parameters_in
from bench.engine.batches import Stream, are_dense_tensors
from bench.engine.route import ShortcutError
from bench.engine.stacking import batched
from bench.probes.binding import Bound, Tensors
from bench.probes.isolation import generator_states, unfused_attention
from bench.problem import Batch
from bench.state import State

if TYPE_CHECKING:
    from bench.engine.task import Task

JITTERS = (4, 4, 8, 8, 16, 16, 64, 64)  # roundings by which the weights are moved, to learn how much rounding can do
TF32_ROUNDING = 2.0**-10


@dataclass(frozen=True)
class Habits:
    """What a cohort must know of a model that it can train."""

    random: bool  # whether it draws from torch's generator, as dropout does
    unused: frozenset[str]  # parameters that the loss does not reach


def habits_of(task: Task) -> Habits:
    """Raises ShortcutError if only the plain route can train this model. Leaves the model as it was."""
    batch, tensors = task.batches.at(1), task.weights | task.constants()
    _require(task.problem.hooks.reason is None, task.problem.hooks.reason or "")
    _require(are_dense_tensors(batch), "its batches hold more than tensors")
    hooked = [name for name, p in task.weights.items() if p._backward_hooks or p._post_accumulate_grad_hooks]
    _require(not hooked, f"{''.join(hooked[:1])} has a gradient hook")
    fixed = [tensor for _, tensor in task.model.named_parameters()] + tree_leaves(batch)
    versions, drawn = [tensor._version for tensor in fixed], generator_states(task.batches.device)
    with _undone(task) as state, _GraphHooks() as watcher:
        grads = _plain_gradients(task, tree_map(lambda leaf: leaf, batch))
        random = [name for name, now in generator_states(task.batches.device).items() if now != drawn[name]]
    _require(not watcher.seen, "the model puts hooks on its gradients")
    _require(not {"python", "numpy"} & set(random), "the model draws from Python's or NumPy's generator")
    _require(versions == [tensor._version for tensor in fixed], "the model writes to its weights or to its batch")
    _require(not any(grad.is_sparse for grad in grads.values()), "the model has sparse gradients")
    _require(not state, f"the model changes {''.join(state[:1])}")
    with _undone(task):
        _run_on_batched_tensors(task, tensors, batch)
    return Habits(bool(random), frozenset(task.weights.keys() - grads.keys()))


def require_same_step(
    task: Task, step: int, weights: Tensor, constants: Tensors, grad: Tensor, written: Tensors, habits: Habits
) -> None:
    """Compare a cohort's `grad` and `written` buffers with those of one plain `backward()` on the task's own model."""

    def plain(weights: Tensor) -> Tensors:
        own = task.weights | task.constants()
        with _undone(task) as state:
            for name, tensor in (task.layout.split(weights) | constants).items():
                own[name].data.copy_(tensor)
            batch = task.batches.at(step)
            task.batches.seed_generators(step, Stream.FORWARD)
            grads = _plain_gradients(task, batch)
            found = grads | {name: tensor.detach().clone() for name, tensor in task.constants().items()}
            for name, tensor in zip(task.weights, start, strict=True):
                own[name].data.copy_(tensor)
        _require(not state, f"the model changes {''.join(state[:1])}")
        _require(task.weights.keys() - grads.keys() == habits.unused, "the model does not always use the same weights")
        return found

    def distances(first: Mapping[str, Tensor]) -> Tensor:
        return torch.stack([(_wide(first[name]) - _wide(tensor)).norm() for name, tensor in expected.items()])

    start = [weight.detach().clone() for weight in task.weights.values()]
    expected = plain(weights)
    sizes = torch.stack([_wide(tensor).norm() for tensor in expected.values()])
    whole = float(sizes[: len(task.weights) - len(habits.unused)].norm())
    if not whole < torch.finfo(weights.dtype).max ** 0.25:  # the run has diverged
        return
    coarse = weights.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
    rounding = TF32_ROUNDING if coarse else torch.finfo(weights.dtype).eps
    errors = distances(task.layout.split(grad) | written).where(sizes.isfinite(), 0)
    allowed = rounding**0.6 * (sizes + 0.01 * whole)
    # Near a rectifier's kink, or at a tiny loss, rounding alone moves a gradient far. Then it moves the plain one too.
    generator = torch.Generator(weights.device).manual_seed(0)
    for jitter in JITTERS:
        if (errors <= allowed.nan_to_num(math.inf)).all():
            return
        moved = weights * (1 + jitter * rounding * torch.empty_like(weights).normal_(generator=generator))
        allowed = allowed.maximum(8 * distances(plain(moved)))
    wrong = [name for name, bad in zip(expected, (~(errors <= allowed)).tolist(), strict=True) if bad]
    if wrong:
        raise ShortcutError(
            "backend", f"at step {step:,} a shortcut gave other numbers for {wrong[0]} than plain PyTorch"
        )


def needs_graph(task: Task) -> bool:
    """Whether the optimizer differentiates its gradient: without a graph it fails, or takes other steps."""

    def path(create_graph: bool) -> Tensor | None:
        parameters = parameters_in(task.point().clone(), task.weights)
        optimizers = task.optimizer_for(parameters, task.optim, task.lr)
        state = State(optimizers=optimizers.each)

        def closure() -> Tensor:
            loss = torch.stack([(p + 1).cosh().sum() for p in parameters.values()]).sum()
            grads = torch.autograd.grad(loss, list(parameters.values()), create_graph=create_graph)
            for parameter, grad in zip(parameters.values(), grads, strict=True):
                parameter.grad = grad
            return loss

        try:
            for step in range(2):
                task.batches.seed_generators(step, Stream.UPDATE)
                optimizers.step(closure)
            return task.layout.join(parameters.values()).detach().nan_to_num()
        except Exception:
            return None
        finally:
            state.restore()  # it may count in a global

    with torch.enable_grad():
        graphed, plain = path(True), path(False)
    return graphed is not None and (plain is None or not torch.equal(graphed, plain))


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float64))


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise ShortcutError("model", otherwise)


@contextmanager
def _undone(task: Task) -> Iterator[list[str]]:
    """Put the model back afterwards. The list then has what changed, but for the contents of the model's buffers."""
    buffers = [(tensor, tensor.clone()) for tensor in task.constants().values()]
    state, changes = State(model=task.model, loss=task.problem.loss), list[str]()
    try:
        yield changes
        for tensor, before in buffers:
            tensor.data.copy_(before)
        changes += state.changes()
    finally:
        state.restore()


def _plain_gradients(task: Task, batch: Batch) -> Tensors:
    """Of the parameters that the loss reaches."""
    before = [weight.grad for weight in task.weights.values()]
    for weight in task.weights.values():
        weight.grad = None
    with torch.enable_grad():
        task.loss(task.model, batch).backward()
    grads = {name: weight.grad for name, weight in task.weights.items() if weight.grad is not None}
    for weight, grad in zip(task.weights.values(), before, strict=True):
        weight.grad = grad
    return grads


def _run_on_batched_tensors(task: Task, tensors: Tensors, batch: Batch) -> None:
    """Under `vmap` no value can reach Python, in whatever way: so neither a branch nor a shape depends on one."""
    copies = {
        name: tensor.detach()[None].clone().requires_grad_(tensor.requires_grad) for name, tensor in tensors.items()
    }
    run = torch.vmap(Bound(task.model, task.problem.loss).at, randomness="different")
    try:
        with (
            torch.enable_grad(),
            unfused_attention(),
            warnings.catch_warnings(),
            _Uses(tensors) as uses,
            _BatchedMemory(),
        ):
            warnings.simplefilter("ignore")
            run(copies, tree_map(lambda leaf: leaf[None].clone(), batch)).sum().backward()
    except Exception as error:
        if not uses.seen:
            raise ShortcutError(
                "model", "the model reads values on the host, or cannot run under vmap", error
            ) from error
    _require(not uses.seen, f"the model reaches {''.join(uses.seen[:1])} by another way than its attribute")


class _Uses(TorchDispatchMode):
    """Note which of some tensors any operation takes, or takes a view of."""

    def __init__(self, tensors: Tensors) -> None:
        super().__init__()
        self.names = {_memory_of(tensor): name for name, tensor in tensors.items() if _memory_of(tensor)}
        self.seen: list[str] = []

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self.seen += filter(None, (self.names.get(_memory_of(leaf)) for leaf in tree_leaves((args, kwargs))))
        return func(*args, **(kwargs or {}))


class _BatchedMemory(TorchFunctionMode):
    """Fresh memory that the model fills, as `rsample` does, must be batched too."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        return batched(result[None]) if func is torch.empty and _functorch.maybe_current_level() else result


class _GraphHooks(TorchFunctionMode):
    """Note whether code reaches into the autograd graph. Under `vmap` it may find none, and quietly do nothing."""

    seen = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self.seen |= func is Tensor.register_hook or getattr(func, "__self__", None) is Tensor.grad_fn
        return func(*args, **(kwargs or {}))


def _memory_of(value: Any) -> int:
    dense = type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided and torch._C._has_storage(value)
    return value.untyped_storage().data_ptr() if dense else 0
