"""What a run's summary says of its settings: notes, and the paper's assumptions that they break."""

import inspect
import re
from contextlib import suppress
from functools import cache
from typing import Any

from torch.optim import Optimizer

from bench.config import plugins
from bench.config.checks import suggestion
from bench.config.settings import Settings
from bench.engine.task import Task


def notes_on(task: Task) -> list[str]:
    """What the user should know of a run's data, model and optimizer."""
    return [*task.notes, *_idle_parameters(task), *_unread_keys(task)]


def _idle_parameters(task: Task) -> list[str]:
    held = {id(p) for group in task.optimizer.param_groups for p in group["params"]}
    if not (idle := [name for name, p in task.moved.items() if id(p) not in held]):
        return []
    names = ", ".join(idle[:4]) + (f" and {len(idle) - 4} more" if idle[4:] else "")
    return [f"No optimizer of {task.optim.target} holds {names}: these trainable parameters never move."]


def _unread_keys(task: Task) -> list[str]:
    """Many optimizers take any keyword, so a mistyped key, or a whole search over it, would change nothing."""
    target = plugins.resolve("optim", task.optim.target)
    if not (unnamed := task.optim.options.keys() - inspect.signature(target).parameters.keys()):
        return []
    wrapped = [inner for each in task.optimizer.each for inner in vars(each).values() if isinstance(inner, Optimizer)]
    owners = [target, *(owner for each in (*task.optimizer.each, *wrapped) for owner in type(each).__mro__)]
    known = set().union(*map(_keys_read_by, owners))
    return [
        f"{task.optim.target} takes any keyword, and seems not to read optim.{key}.{suggestion(key, sorted(known))}"
        for key in sorted(unnamed - known)
    ]


@cache
def _keys_read_by(owner: Any) -> set[str]:
    """The arguments of a class or function, and the keys that its source looks up in anything but a `state`."""
    keys: set[str] = set()
    with suppress(OSError, TypeError, ValueError):
        keys |= inspect.signature(owner).parameters.keys()
        keys |= {*re.findall(r"""(?<!state)\b(?:\[|\.get\(|\.pop\()['"](\w+)['"]""", inspect.getsource(owner))}
    return keys


def broken_assumptions(settings: Settings, task: Task) -> list[str]:
    """Those of the paper's assumptions that the settings break. The probes report the model's."""
    options = settings.optim.options
    groups = [options] if settings.optim.builtin else task.optimizer.param_groups

    def uses(key: str) -> bool:
        return any(group.get(key) for group in groups)

    shuffled = task.batches.sampling == "shuffle"
    broken = {
        "Shuffled epochs: batches are not independent, and σ is that of sampling with replacement": shuffled,
        "Momentum: the paper's methods have none": uses("momentum")
        or any(g.get("betas") and g["betas"][0] for g in groups),
        "Weight decay: the optimizer does not minimise F alone": uses("weight_decay"),
        "Clipping: the gradient that the optimizer sees is biased": settings.schedule.clip,
        "A schedule: the paper's η is constant": not settings.schedule.constant or uses("lr_decay"),
        "δ ≥ 1/d: Theorem 3.6 does not apply": settings.optim.name == "adagrad"
        and max(options["eps"], options["initial_accumulator_value"] ** 0.5) * task.layout.dimension >= 1,
    }
    return [assumption for assumption in broken if broken[assumption]]
