"""`measure`: every probe on anyone's model, in one call."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from bench import progress
from bench.config.checks import require_positive
from bench.errors import InputError
from bench.probes import curvature as smoothness
from bench.probes.batch import placed
from bench.probes.examples import Examples
from bench.probes.geometry import Geometry
from bench.probes.isolation import generator_states, in_modes, restore_generators
from bench.probes.layout import NameFilter, is_lazy, selected
from bench.probes.noise import examined_with_noise, gradient_noise
from bench.probes.objective import Objective
from bench.probes.sampling import batch_size_of, sample_of
from bench.probes.scores import held_out_scores
from bench.probes.snapshot import Extra, Snapshot, probes_in
from bench.problem import Batch, Problem

LABELS = ("labels", "label", "targets", "target", "y")  # the keys under which a dict may hold its targets


@progress.stage("Measuring")
@torch.inference_mode(False)  # the copies of the weights must be fit for autograd
def measure(
    model: Problem | nn.Module,
    loss_fn: Callable[[Any, Any], Tensor] | None = None,
    data: Any = None,
    batch_size: int | Literal["full"] | None = None,
    *,
    curvature: bool = True,
    examples: int | None = None,
    curvature_examples: int | None = None,
    parameters: NameFilter | None = None,
    gap: float = smoothness.GAP,
    budget: int = smoothness.BUDGET,
    seed: int = 0,
    extra: Extra | None = None,
) -> Geometry:
    """Measure ∇F, σ and L at a model's present weights, and leave the model as it was.

    `caveats` in the result says which F was probed, where the model breaks an assumption of the paper.

    Args:
        model: a Problem, which brings its own loss and data; or a module.
        loss_fn: takes `(outputs, targets)` and returns the mean loss.
        data: tensors, a Dataset, a DataLoader or an iterator of batches. A batch is `(*inputs, targets)`, or a dict
            of the model's keywords with the targets under `labels`. A dict of inputs is passed by keyword.
        batch_size: the training batch size, which scales σ. By default the DataLoader's.
        curvature: False skips L, λ and the diagonal, which are most of the cost.
        examples: measure on a random choice of this many examples. By default on all.
        curvature_examples: the same for curvature alone.
        parameters: measure only those whose name passes this function, or holds this regular expression.
        gap: stop when ‖L‖₁ is within this fraction of its lower bound,
        budget: or after about this many Hessian-vector products, and fewer on a large model. L is valid either way.
        seed: of the curvature probe's random vectors.
        extra: further probes, each a function of a Snapshot: in a dict by name, or in a list.
    """
    problem = problem_of(model, loss_fn, data)
    data = problem.train if data is None else data
    if (batch_size := batch_size_of(data) if batch_size is None else batch_size) is None:
        raise InputError("σ depends on the training batch size: pass batch_size=.")
    size = None if batch_size == "full" else batch_size
    require_positive(batch_size=size, examples=examples, curvature_examples=curvature_examples, gap=gap, budget=budget)
    further = [partial(smoothness.curvature, gap=gap, budget=budget, seed=seed)] * curvature + probes_in(extra)

    sample = sample_of(data, examples, size or 64, problem.collate)
    give_lazy_layers_shapes(problem, sample)
    names = selected(problem.model, parameters) if parameters else None
    objective = Objective.of(problem.model, problem.loss, sample, size or len(sample), names)
    objective = replace(objective, batch_size=size or math.inf)
    objective, noise = (objective.examined(), None) if further else examined_with_noise(objective)
    splits = {"test": problem.test, "validation": problem.validation}
    at = Snapshot(
        objective,
        curvature_examples=curvature_examples or len(sample),
        held_out={name: Examples.of(split, problem.collate) for name, split in splits.items() if split is not None},
        scores=problem.scores,
    )
    if noise:
        at.take(noise)
    return Geometry.of(at, [gradient_noise, held_out_scores], further)


def problem_of(model: Problem | nn.Module, loss_fn: Callable[[Any, Any], Tensor] | None, data: Any) -> Problem:
    if isinstance(model, Problem):
        if loss_fn is not None or data is not None:
            raise InputError("A Problem has its own loss and data: call measure(problem, batch_size=32).")
        return model
    if loss_fn is None or data is None:
        raise InputError("measure takes a Problem, or a model with its loss function and its data.")
    return Problem(model, [], partial(_supervised_loss, loss_fn))  # `data` may be a stream, which a Problem refuses


def _supervised_loss(loss_fn: Callable[[Any, Any], Tensor], model: nn.Module, batch: Batch) -> Tensor:
    if isinstance(batch, Mapping) and (key := next((key for key in LABELS if key in batch), None)):
        inputs = {name: value for name, value in batch.items() if name != key}
        by_name = _accepts(model, **inputs) or len(inputs) != 1
        outputs = (
            model(**batch) if key in _arguments(model) else model(**inputs) if by_name else model(*inputs.values())
        )
        return loss_fn(outputs, batch[key])
    if not isinstance(batch, (tuple, list)) or len(batch) < 2:
        raise InputError(
            "measure takes batches of (inputs, targets), or dicts with the key labels. For any other, pass a Problem."
        )
    *arguments, targets = batch
    if len(arguments) == 1 and isinstance(arguments[0], Mapping):
        return loss_fn(model(**arguments[0]), targets)
    if len(arguments) == 1 and isinstance(arguments[0], (tuple, list)) and not _accepts(model, arguments[0]):
        arguments = list(arguments[0])
    return loss_fn(model(*arguments), targets)


def _signature(model: nn.Module) -> inspect.Signature:
    """PyTorch's wrappers, as from torch.compile or DDP, pass whatever they are given to their one child."""
    found = inspect.signature(model.forward)
    kinds = [each.kind for each in found.parameters.values()]
    passes_on = kinds == [inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD]
    wraps = passes_on and type(model).__module__.startswith("torch.") and len(children := list(model.children())) == 1
    return _signature(children[0]) if wraps else found


def _arguments(model: nn.Module) -> Mapping[str, Any]:
    """A model that takes any keyword is taken to have every one."""
    try:
        found = _signature(model).parameters
    except ValueError:  # a ScriptModule's has no signature
        return {}
    return dict.fromkeys(LABELS) if any(each.kind is each.VAR_KEYWORD for each in found.values()) else found


def _accepts(model: nn.Module, /, *args: Any, **kwargs: Any) -> bool:
    try:
        _signature(model).bind(*args, **kwargs)
    except TypeError:
        return False
    except ValueError:
        pass
    return True


def give_lazy_layers_shapes(problem: Problem, examples: Examples) -> None:
    """They get the weights that the user's own first batch would have drawn for them."""
    if is_lazy(problem.model):
        first = next(problem.model.parameters())
        states = generator_states(first.device)
        batch = placed(examples.sample(2).read(), first.device, first.dtype)
        restore_generators(first.device, states)
        with torch.no_grad(), in_modes(problem.model, lambda layer: False):
            problem.loss(problem.model, batch)
        restore_generators(first.device, states)
