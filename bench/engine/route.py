"""The route by which some runs train: the plain one, or a cohort with its shortcuts."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

Shortcut = Literal["backend", "model", "stacking", "flat", "optimizer", "graph"]
NEEDS_GRAPH = "the optimizer differentiates the gradient"


class ShortcutError(Exception):
    """A shortcut failed, or gave another result than plain PyTorch. The runs start again without it."""

    def __init__(self, shortcut: Shortcut, reason: str, cause: BaseException | None = None) -> None:
        first_sentence = " ".join(str(cause).split()).partition(". ")[0].rstrip(".")[:160]
        super().__init__(f"{reason} ({first_sentence or type(cause).__name__})" if cause else reason)
        self.shortcut = shortcut

    @classmethod
    def of(cls, shortcut: Shortcut, reason: str, cause: Exception) -> ShortcutError:
        return cause if isinstance(cause, cls) else cls(shortcut, reason, cause)


@dataclass(frozen=True)
class Backend:
    """How a cohort computes its gradients."""

    vectorised: bool = False  # vmap over the members, in place of a loop
    traced: bool = False  # record the tensor operations once; on a GPU, also replay them as a CUDA graph
    compiled: bool = False
    channels_last: bool = False  # the layout in which a CPU convolves fastest
    rewritten: bool = False  # faster ways for a CPU to compute some operations: see rewrites.py
    onednn: bool = False  # among them, matrix products by oneDNN in place of MKL

    def plainer(self) -> Backend | None:
        """Without its most daring shortcut. None if it has none."""
        names = [
            name for name in ("compiled", "rewritten", "channels_last", "vectorised", "traced") if getattr(self, name)
        ]
        return replace(self, **{names[0]: False, "onednn": False}) if names else None


@dataclass(frozen=True)
class Route:
    """Each choice changes the rounding, so it is recorded before step 0."""

    backend: Backend | None = None  # None: each run alone, as a Task
    stacked: bool = False  # one optimizer under vmap for all members, in place of one for each
    keeps_graph: bool = False  # the optimizer differentiates the gradient
    why: tuple[str, ...] = ()  # what ruled out a faster route
    flat: bool = False  # the optimizer is given all parameters as one vector

    def without(self, failure: ShortcutError) -> Route:
        """The fastest route that avoids the failed shortcut."""
        route = replace(self, why=(*self.why, str(failure)))
        if failure.shortcut == "stacking":
            return replace(route, stacked=False)
        if failure.shortcut == "flat":
            return replace(route, flat=False)
        if failure.shortcut == "backend" and self.backend and (plainer := self.backend.plainer()):
            return replace(route, backend=plainer, stacked=self.stacked and plainer.vectorised)
        return Route(keeps_graph=self.keeps_graph or failure.shortcut == "graph", why=route.why)

    def record(self) -> dict[str, Any]:
        """Its part of plan.json."""
        return asdict(self) | {"why": list(self.why)}

    @classmethod
    def recorded(cls, plan: dict[str, Any]) -> Route:
        backend = plan["backend"] and Backend(**plan["backend"])
        why, flat = tuple(plan.get("why", ())), plan.get("flat", False)
        return cls(backend, plan.get("stacked", False), plan.get("keeps_graph", False), why, flat)

    def summary(self, rule: bool) -> dict[str, Any]:
        """Its part of summary.json. `rule` says whether the optimizer is one of our rules."""
        update = "rule" if rule else "stacked" if self.stacked else "separate"
        return {"training": "cohort" if self.backend else "alone", "update": update, "why": list(self.why)}
