"""Refuse settings that cannot train, before anything is stored."""

from __future__ import annotations

import inspect
import sys
from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache

import torch

from bench.config import plugins
from bench.config.checks import typed
from bench.config.identity import family
from bench.config.plugins import load_data
from bench.config.settings import Injection, Part, Probing, Settings
from bench.engine.assembly import PLAIN, SGD, build_task, first_step_of, name_of, noisy_coordinates, within_limits
from bench.engine.basis import Start
from bench.engine.remarks import notes_on
from bench.engine.route import ShortcutError
from bench.engine.trial import needs_graph
from bench.errors import InputError
from bench.probes.batch import tensors_of
from bench.probes.isolation import CPU, own_randomness


def check(settings: Settings) -> None:
    """Refuse settings that cannot train, after at most one step."""
    if settings.pretrained:
        _check_source(settings)
    # The basis is tried on a stand-in, since the real one may need a curvature probe.
    basis = plugins.build("basis", settings.basis, Start(1, lambda examples: torch.ones(1)))
    if (
        basis
        and not basis.diagonal
        and settings.probes.noise
        and settings.data
        and not load_data(settings.data).rotatable
    ):
        raise InputError(
            f"basis={settings.basis.name} needs twice as many fixed examples of noise as dimensions, or σ is wrong. "
            "Use data.examples=null with data.dimension up to 4096, or probes.noise=false."
        )
    noise, settings = settings.noise, replace(settings, basis=PLAIN, seed=0, probes=Probing(), noise=Injection())
    with within_limits(name_of(settings)):  # the identity of the user's own model is found by building it
        code = family(settings)
    dimension = _check_first_step(settings, code)
    if noise.kappa:
        noisy_coordinates(noise, dimension)


def check_scores(settings: Settings, validation: bool, score: str) -> None:
    """Refuse a workload that lacks the validation set, or the held-out score, that a study goes by."""
    if not (validation and settings.problem) and score == "loss":
        return
    task = build_task(replace(settings, basis=PLAIN, noise=Injection(), optim=SGD, lr=1.0))
    if validation and "validation" not in task.held_out:
        raise InputError(
            f"The validation rule needs a validation set, and {name_of(settings)} gives none. "
            "Pass validation=... to its Problem."
        )
    if validation and "test" not in task.held_out:
        _warn_once(f"{name_of(settings)} has no test set, so its scores are on the data that tuned them, and flatter.")
    if score == "loss":
        return
    with own_randomness(CPU), torch.no_grad(), first_step_of(name_of(settings), on_a_cpu=True):
        scores = task.problem.scores if task.held_out else None
        names = dict.fromkeys(["loss", *(scores(task.model.eval(), task.batches.at(0)) if scores else ())])
        if score not in names:
            raise InputError(f"metric={score}, but the held-out scores of {name_of(settings)} are: {', '.join(names)}.")


def _check_source(settings: Settings) -> None:
    """This goes before the data is loaded, which would blame the tokenizer for a model that is absent or has none."""
    assert settings.model
    assert settings.data
    keys, name = settings.data.options, typed("model.name", settings.model.options["name"], str)
    kind = (
        load_data(settings.data).spec.kind
        if "tokenizer" not in keys
        else "language"
        if "context" in keys
        else "sentence"
    )
    plugins.build("model", Part("pretrained", "bench.builtin.models.pretrained.network.require_data"), name, kind)


@lru_cache(maxsize=256)
def _check_first_step(settings: Settings, code: str) -> int:
    """Returns d. `code` only keeps the cache fresh."""
    task = build_task(settings)
    if not settings.schedule.constant and any(group.get("lr") is None for group in task.optimizer.param_groups):
        raise InputError(f"{settings.optim.target} has no step size to schedule. Leave schedule and warmup out.")
    for optimizer in task.optimizer.each:
        _require_self_contained(type(optimizer))
    for note in notes_on(task)[len(task.notes) :]:
        _warn_once(note)
    if task.trusted and settings.optim.builtin:
        return task.layout.dimension
    state = task.state()
    with own_randomness(CPU), first_step_of(f"{name_of(settings)} with {settings.optim.target}", on_a_cpu=True):
        first, again = (tensors_of(task.batches.at(0)) for _ in range(2))
        if not all(
            a.shape == b.shape and a.to_dense().allclose(b.to_dense(), 0, 0, True)
            for a, b in zip(first, again, strict=True)
        ):
            raise InputError(
                f"The dataset of {name_of(settings)} has random numbers or a position of its own, so no run could be "
                "repeated. Draw from the global generators of torch, NumPy or Python, which each step seeds."
            )
        task.keeps_graph = needs_graph(task)
        with suppress(ShortcutError):
            task.advance(1)
    state.restore()  # a plug-in may count in a global
    return task.layout.dimension


def _require_self_contained(kind: type) -> None:
    """SophiaG leaves its curvature estimate to the training loop. Without that call it would be another algorithm."""
    methods = (inspect.unwrap(member) for owner in kind.__mro__ for member in vars(owner).values() if callable(member))
    names = {name for method in methods if inspect.isfunction(method) for name in method.__code__.co_names}
    if callable(getattr(kind, "update_hessian", None)) and "update_hessian" not in names:
        raise InputError(
            f"{kind.__name__} leaves update_hessian to the training loop, which does not call it. "
            "Write a subclass whose step does."
        )


@cache
def _warn_once(text: str) -> None:
    print(f"Warning: {text}", file=sys.stderr)
