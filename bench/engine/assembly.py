"""From settings to a Task."""

from __future__ import annotations

import math
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

import psutil
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from bench.config import plugins
from bench.config.identity import family
from bench.config.plugins import load_data
from bench.config.settings import Injection, Part, Probing, Schedule, Settings
from bench.engine.basis import Start
from bench.engine.batches import Batches, ProblemData
from bench.engine.injection import InjectedNoise
from bench.engine.supervised import next_tokens, require_fit, require_own_tokenizer, supervised
from bench.engine.task import Task
from bench.errors import InputError
from bench.probes.batch import placed
from bench.probes.curvature import default_curvature_examples, smoothness_of
from bench.probes.examples import Examples
from bench.probes.gradient import full_gradient
from bench.probes.isolation import CPU, own_randomness
from bench.probes.objective import Objective
from bench.probes.traits import Traits
from bench.problem import SPLITS, Problem
from bench.state import is_users

if TYPE_CHECKING:
    from data.dataset import Dataset

PLAIN = Part("plain", "bench.engine.basis.plain")
SGD = Part("sgd", "bench.builtin.optim.sgd.SGD")
MOST_TENSORS = 20_000  # parameter tensors of one model


def choose_device(name: str) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise InputError("device=cuda, but PyTorch finds no GPU here. Use device=cpu.")
    return torch.device("cuda", torch.cuda.current_device()) if name != "cpu" and torch.cuda.is_available() else CPU


def build_task(settings: Settings, device: torch.device = CPU, keeps_graph: bool = False) -> Task:
    """A new model each time. It is made on the CPU, so that a seed gives the same start on any device."""
    dtype = torch.float64 if settings.precision == "float64" else torch.float32
    with own_randomness(device, settings.seed):
        problem, data, notes = (_own_problem if settings.problem else _model_on_data)(settings, device, dtype)
        batches = _batches(settings, data)
        with first_step_of(name_of(settings)):
            problem.hooks.start(settings.steps, max(1, len(batches.examples) // batches.size))
    dimension = sum(p.numel() for p in problem.model.parameters() if p.requires_grad)
    if not dimension:
        raise InputError(f"{name_of(settings)} has no trainable parameter.")
    start = Start(dimension, lambda count: _first_smoothness(*workload_of(replace(settings, steps=0)), device, count))
    basis, noise = plugins.build("basis", settings.basis, start), None
    if kappa := settings.noise.kappa:
        count = noisy_coordinates(settings.noise, dimension)
        at_start = replace(workload_of(replace(settings, steps=0))[0], basis=settings.basis)
        total = kappa * _noise_unit(at_start, family(at_start), device)
        noise = InjectedNoise(settings.seed, count, total, torch.empty(dimension, dtype=dtype, device=device))
    examined_once = settings.pretrained and settings.probes.losses_only
    task = Task(
        problem,
        batches,
        settings.optim,
        settings.lr,
        settings.steps,
        settings.schedule,
        basis and basis.to(device, dtype),
        keeps_graph,
        trusted=settings.trusted,
        noise=noise,
        each_step=settings.probes.each_step,
        traits=partial(_first_traits, settings, device) if examined_once else None,
    )
    task.notes += notes
    return task


def workload_of(settings: Settings) -> tuple[Settings, str]:
    """The settings without what leaves the model and its batches alone, and a key that also covers their code."""
    bare = replace(settings, optim=SGD, lr=None, basis=PLAIN, schedule=Schedule(), probes=Probing(), noise=Injection())
    return bare, family(bare)


def name_of(settings: Settings) -> str:
    part = settings.problem or settings.model
    assert part
    return f"model={part.name}" if part.builtin and not settings.problem else part.target


def _model_on_data(settings: Settings, device: torch.device, dtype: torch.dtype) -> tuple[Problem, Dataset, list[str]]:
    part = settings.model
    assert part
    assert settings.data
    data = _data_on(settings.data, device, dtype)

    def build() -> nn.Module:
        with within_limits(name_of(settings)):
            model = plugins.build("model", part, data.spec)
        if not isinstance(model, nn.Module):
            raise InputError(f"{part.target} gave a {type(model).__name__}, not a torch.nn.Module.")
        return model

    model: Any = build()
    if settings.pretrained:
        data = replace(data, notes=(*data.notes, *model.notes))
        data = next_tokens(data) if model.predicts_tokens and data.spec.kind == "sentence" else data
    problem = supervised(model, data)
    if not settings.trusted:
        with own_randomness(CPU, settings.seed + 1):
            require_own_tokenizer(problem.model, data.spec, build)
    _settle(name_of(settings), problem, device, dtype)
    return problem, data, [*data.notes, *([] if part.builtin else require_fit(part.target, problem, data.spec))]


def _own_problem(
    settings: Settings, device: torch.device, dtype: torch.dtype
) -> tuple[Problem, ProblemData, list[str]]:
    assert settings.problem
    with within_limits(name_of(settings)):
        problem = plugins.load_problem(settings.problem, settings.seed)
    _settle(name_of(settings), problem, device, dtype)
    splits = {
        name: Examples.of(data, problem.collate) for name in SPLITS if (data := getattr(problem, name)) is not None
    }
    tensors = {
        name: placed(found.tensors, device, dtype) for name, found in splits.items() if found.tensors is not None
    }
    held: dict[str, Any] = {name: tuple(t) if isinstance(t, list) else t for name, t in tensors.items()}
    problem = replace(problem, **held)
    return problem, ProblemData(Examples.of(problem.train, problem.collate), device, dtype), []


def _settle(name: str, problem: Problem, device: torch.device, dtype: torch.dtype) -> None:
    """Give lazy layers their shapes, and move the model."""
    model = problem.model
    if complex_ones := [key for key, p in model.named_parameters() if p.is_complex()]:
        raise InputError(f"{name} has the complex parameter {complex_ones[0]}. Hold it as torch.view_as_real does.")
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        modes = {layer: layer.training for layer in model.modules()}
        with torch.no_grad(), first_step_of(name):
            problem.loss(
                _cast(model, dtype).cpu().eval(),
                placed(Examples.of(problem.train, problem.collate).batch([0, 0]), CPU, dtype),
            )
        for layer, training in modes.items():
            layer.training = training
    _cast(model, dtype).to(device)


def _cast(model: nn.Module, dtype: torch.dtype) -> nn.Module:
    """`to(dtype)` would also drop the imaginary part of a complex buffer."""
    return model.double() if dtype == torch.float64 else model.float()


def _batches(settings: Settings, data: Dataset | ProblemData) -> Batches:
    count = len(Batches(data, 1).examples)
    if settings.batch_size == "full":
        if settings.data and load_data(settings.data).spec.kind == "noise":
            raise InputError("batch_size=full needs a finite dataset. For a gradient with no noise, use model.noise=0.")
        return Batches(data, count, settings.seed, "full")
    if settings.sampling == "shuffle" and settings.batch_size > count:
        raise InputError(f"batch_size={settings.batch_size} with sampling=shuffle, but there are {count:,} examples.")
    return Batches(data, settings.batch_size, settings.seed, settings.sampling)


def noisy_coordinates(noise: Injection, dimension: int) -> int:
    if (count := noise.coordinates or dimension) > dimension:
        raise InputError(f"noise.coordinates={count}, but the model has {dimension:,} trainable parameters.")
    return count


@contextmanager
def first_step_of(name: str, on_a_cpu: bool = False) -> Iterator[None]:
    """An error in the user's code, on one line, with the place in that code."""
    try:
        yield
    except (InputError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        if on_a_cpu and "cuda" in str(error).lower():  # code that needs a GPU can be tried only by the run itself
            return
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users(frame.filename)]
        place = f", in {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
        raise InputError(f"{name} fails at its first step{place}: {type(error).__name__}: {error}") from error


@contextmanager
def within_limits(name: str) -> Iterator[None]:
    """Stop building a model as soon as it is too large: each parameter is counted before its memory is written."""
    room, sizes = psutil.virtual_memory().total // 3, [0]  # for the weights, their gradient and one copy
    too_large = InputError(
        f"{name} is too large: the limits are {MOST_TENSORS:,} parameter tensors and {room >> 20:,} MB."
    )

    def count(module: nn.Module, key: str, parameter: Any) -> None:
        if not nn.parameter.is_lazy(parameter) and not parameter.is_meta:
            sizes.append(sizes[-1] + parameter.nbytes)
        if len(sizes) > MOST_TENSORS or sizes[-1] > room:
            raise too_large

    try:
        with register_module_parameter_registration_hook(count):
            yield
    except (TypeError, RuntimeError, OverflowError, InputError) as error:
        overflows = any(word in str(error).lower() for word in ("overflow", "can't allocate", str(too_large).lower()))
        raise (too_large if overflows or isinstance(error, OverflowError) else error) from error.__cause__


@lru_cache(maxsize=1)
def _data_on(part: Part, device: torch.device, dtype: torch.dtype) -> Dataset:
    return load_data(part).to(device, dtype)


@lru_cache(maxsize=16)
def _first_smoothness(workload: Settings, code: str, device: torch.device, count: int | None) -> Tensor:
    """`code` only keeps the cache fresh. The sample is the same on any device, and so is the basis."""
    return _smoothness(build_task(workload, device).objective, count)


def _first_traits(settings: Settings, device: torch.device) -> Traits:
    """Examining a large model takes longer than finding its loss. A study's runs share one examination."""
    return _traits_of(*workload_of(replace(settings, seed=0, steps=0)), device)


@lru_cache(maxsize=16)
def _traits_of(workload: Settings, code: str, device: torch.device) -> Traits:
    """`code` only keeps the cache fresh."""
    return build_task(workload, device).objective.traits


@lru_cache(maxsize=4096)
def _noise_unit(at_start: Settings, code: str, device: torch.device) -> float:
    """√(‖L‖₁·F) at one seed's initial weights, in the optimizer's coordinates. `code` only keeps the cache fresh."""
    objective = build_task(at_start, device).objective
    loss, smoothness = full_gradient(objective).loss, float(_smoothness(objective, None).sum())
    if not (0 < loss < math.inf and 0 < smoothness < math.inf):
        raise InputError(
            f"noise.kappa needs a positive loss and some curvature at the start, but F={loss:.3g} and "
            f"‖L‖₁={smoothness:.3g}."
        )
    return math.sqrt(loss * smoothness)


def _smoothness(objective: Objective, count: int | None) -> Tensor:
    sample = objective.examples.at_most(count or default_curvature_examples(objective.examples))
    size = min(len(sample), 64)
    return smoothness_of(replace(objective.on(sample), batch_size=size, micro_batch=size))
