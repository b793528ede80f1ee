"""What the members of one cohort may differ in, besides their seed: the numbers that say how they step."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any

from torch.utils._pytree import tree_leaves, tree_map

from bench.config.identity import family
from bench.config.settings import Part, Schedule, Settings


@dataclass(frozen=True)
class Recipe:
    """How one run turns its gradients into steps."""

    optim: Part
    lr: float | None
    schedule: Schedule

    @classmethod
    def of(cls, settings: Settings) -> "Recipe":
        return cls(settings.optim, settings.lr, settings.schedule)

    def values(self) -> list[Any]:
        """All that it holds, in an order that is the same for every member of a cohort."""
        return tree_leaves([self.lr, sorted(_keys(self).items())])


def kin(settings: Settings) -> str:
    """Equal for runs that may train in one cohort: they differ only in seed, step size, `warmup` and the floats of
    `optim.*`, `floor` and `clip`.

    A number that is 0 or infinite usually switches a part of the update off, so runs must agree in those.
    """
    keys = tree_map(lambda v: 1.0 if type(v) is float and v and math.isfinite(v) else v, _keys(Recipe.of(settings)))
    return family(with_keys(settings, keys | {"warmup": min(1, settings.schedule.warmup)}))


def differing_keys(settings: Settings, other: Settings) -> dict[str, Any]:
    """The keys of `optim.*` and of the schedule in which `other` differs from one of its kin, with its values."""
    own = _keys(Recipe.of(settings))
    return {key: value for key, value in _keys(Recipe.of(other)).items() if value != own[key]}


def with_keys(settings: Settings, keys: dict[str, Any]) -> Settings:
    """The inverse of `differing_keys`."""
    options = {key.removeprefix("optim."): value for key, value in keys.items() if key.startswith("optim.")}
    schedule = replace(settings.schedule, **{key: value for key, value in keys.items() if not key.startswith("optim.")})
    return replace(settings, optim=replace(settings.optim, options=settings.optim.options | options), schedule=schedule)


def _keys(recipe: Recipe) -> dict[str, Any]:
    return {f"optim.{key}": value for key, value in recipe.optim.options.items()} | asdict(recipe.schedule)
