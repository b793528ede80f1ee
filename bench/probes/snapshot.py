"""One run at one step, as a probe sees it. A probe is a function of a Snapshot that returns named numbers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from bench import progress
from bench.errors import InputError
from bench.probes.cost import Cost
from bench.probes.curvature import default_curvature_examples
from bench.probes.examples import Examples
from bench.probes.gradient import Gradient, full_gradient
from bench.probes.hessian import Hessian, Unmeasurable
from bench.probes.isolation import own_randomness
from bench.probes.layout import Layout
from bench.probes.noise import Noise, noise_of
from bench.probes.objective import Objective
from bench.probes.optimizer_state import OptimizerState
from bench.probes.scores import Means, means_over
from bench.problem import Scores

Findings = dict[str, Any]  # columns of metrics.csv, and the per-coordinate vectors that `Geometry` names
Probe = Callable[["Snapshot"], Mapping[str, Any]]
Extra = Mapping[str, Probe] | Sequence[Probe]


@dataclass
class Snapshot:
    """Each figure is computed when it is first asked for, and once. Nothing that it offers changes the run.

    Vectors are flat, in the order of the measured parameters, and in the coordinates that the optimizer moves.
    """

    objective: Objective  # on all the training examples at hand
    step: int = 0
    examples: int | None = None  # the most behind the gradient and σ
    curvature_examples: int | None = None
    held_out: Mapping[str, Examples] = field(default_factory=dict)
    scores: Scores | None = None
    optimizer: Callable[[], OptimizerState | None] = lambda: None
    memory: dict[str, Any] = field(default_factory=dict)  # a probe's tensors and numbers for the run's later steps
    caveats: list[str] = field(default_factory=list)  # what the probes have found so far that limits their figures

    @property
    def layout(self) -> Layout:
        """`layout.split(vector)` gives a vector by parameter name."""
        return self.objective.layout

    @property
    def weights(self) -> Tensor:
        """The model's own, whatever the basis."""
        return self.layout.join(self.objective.weights.values())

    @property
    def loss(self) -> float:
        return self.gradient.loss

    @property
    def grad(self) -> Tensor:
        return self.gradient.vector.to(self.objective.device, self.objective.dtype, copy=True)

    @property
    def sigma(self) -> Tensor:
        return self.noise.sigma(self.objective).to(self.objective.dtype)

    def hessian(self, vectors: Tensor) -> Tensor:
        """H·v for one vector (d,), or for each row of (k, d), on the curvature's examples."""
        if vectors.shape[-1:] != (self.layout.dimension,):
            raise InputError(f"hessian takes vectors of {self.layout.dimension} entries, not {tuple(vectors.shape)}.")
        rows = vectors.detach().to(self.objective.device, self.objective.dtype).reshape(-1, self.layout.dimension)
        with self.products() as hessian:
            return hessian(rows).reshape(vectors.shape).to(vectors)

    @cached_property
    def optimizer_state(self) -> OptimizerState | None:
        """None where no optimizer is at work, as in `measure`."""
        return self.optimizer()

    def mean(self, scores: Scores, split: str = "train") -> dict[str, float]:
        """The mean over a whole split of each number that `scores(model, batch)` returns."""

        def renamed(model: Any, batch: Any) -> Any:  # one of them may be called loss, and need not be F
            found = scores(model, batch)
            return {f"/{name}": value for name, value in found.items()} if isinstance(found, Mapping) else found

        found = means_over(self.objective, self._split(split), renamed).values
        return {name[1:]: value for name, value in found.items() if name != "loss"}

    def losses(self, split: str = "train") -> dict[str, float]:
        """F on the whole training set, or a held-out split's loss and scores in evaluation mode."""
        if split == "train" and self.is_whole and {"noise", "gradient"} & vars(self).keys():
            return {"loss": self.loss}
        with progress.stage(f"{split} loss", len(self._split(split) or self.objective.examples), "examples"):
            return (split == "train" and self._loss_with_the_rest()) or self._losses(split)

    @cached_property
    def sample(self) -> Objective:
        """The objective on the examples behind the gradient and σ."""
        return self.objective.on(self.objective.examples.at_most(self.examples))

    @property
    def is_whole(self) -> bool:
        return len(self.sample.examples) >= self.sample.examples.population

    @cached_property
    def gradient(self) -> Gradient:
        if "noise" in vars(self):
            return self.noise.gradient
        with progress.stage("gradient", len(self.sample.examples), "examples"):
            return self._gradient()

    @cached_property
    def noise(self) -> Noise:
        return self.take(noise_of(self.sample))

    def take(self, noise: Noise) -> Noise:
        """Keep σ, which the examination of the model may have found already."""
        self.noise = noise
        self.caveats += noise.caveats
        return noise

    @contextmanager
    def products(self) -> Iterator[Hessian]:
        """The Hessian, for many products in a row. Whatever goes wrong with it becomes `Unmeasurable`."""
        try:
            with self.objective.isolated(), self._hessian.lanes.narrowed(), progress.stage("curvature"):
                yield self._hessian
        except Unmeasurable:
            raise
        except Exception as error:
            reason = str(error).strip().partition("\n")[0][:160] or type(error).__name__
            raise Unmeasurable(f"Hessian-vector products failed, so L and λ are empty ({reason})") from error

    @cached_property
    def cost(self) -> Cost:
        usual = default_curvature_examples(self.objective.examples)
        with self.objective.isolated():
            return Cost.of(self.objective, usual)

    @cached_property
    def _hessian(self) -> Hessian:
        count = self.curvature_examples or self.cost.examples
        return Hessian(self.objective.on(self.objective.examples.at_most(count)))

    def _gradient(self) -> Gradient:
        return full_gradient(self.sample)

    def _loss_with_the_rest(self) -> dict[str, float] | None:
        """F from the examples that σ's sample left out, if it took a good part of them and all count alike."""
        examples, traits, noise = self.objective.examples, self.objective.traits, vars(self).get("noise")
        if not noise or noise.caveats or traits.coupled or traits.uneven or len(examples.blocks) > 1:
            return None
        if not 0.25 <= (share := len(self.sample.examples) / len(examples)) < 1:
            return None
        rest = replace(examples, blocks=(examples.shuffled().blocks[0][len(self.sample.examples) :],))
        found = means_over(self.objective.on(rest), None, None)
        return {"loss": share * noise.gradient.loss + (1 - share) * found.values["loss"]} if found.even else None

    def _losses(self, split: str) -> dict[str, float]:
        return self._means(split).values

    def _means(self, split: str) -> Means:
        found = means_over(self.objective, held_out := self._split(split), None if split == "train" else self.scores)
        if held_out and found.examples < len(held_out):
            part = f"{found.examples:,} of {len(held_out):,}"
            self.caveats.append(f"The model takes only whole batches: the {split} figures are from {part} examples")
        for name in found.no_means:
            self.caveats.append(f"{split}/{name} is left empty: it is no mean, and the split does not fit in one batch")
        return found

    def _split(self, name: str) -> Examples | None:
        if name != "train" and name not in self.held_out:
            raise InputError(f"There is no {name} split. This run has {', '.join(['train', *self.held_out])}.")
        return self.held_out.get(name)


def probes_in(extra: Extra | None) -> list[Probe]:
    """A dict names each probe, and its columns begin with that name. Those in a list name their columns in full."""
    if callable(extra):
        extra = [extra]
    named = extra.items() if isinstance(extra, Mapping) else [("", probe) for probe in extra or ()]
    if not all(callable(probe) for _, probe in named):
        raise InputError("extra= takes functions of a snapshot, in a dict by name or in a list.")
    return [partial(_guarded, name, probe) for name, probe in named]


def name_of(probe: Any) -> str:
    """For messages and keys. It is the same in every process."""
    if isinstance(probe, partial):
        return (probe.args[0] or name_of(probe.args[1])) if probe.func is _guarded else name_of(probe.func)
    return getattr(probe, "__name__", type(probe).__name__)


def _guarded(name: str, probe: Probe, at: Snapshot) -> Findings:
    """Run someone's probe on a random stream of its own, and check what it returns."""
    with own_randomness(at.objective.home, at.step % 2**32):
        found = probe(at)
    title = name or name_of(probe)
    if not isinstance(found, Mapping):
        raise InputError(f"The probe {title} must return a dict of numbers, and not a {type(found).__name__}.")
    for key, value in found.items():
        is_number = isinstance(value, Real) or (hasattr(value, "item") and torch.as_tensor(value).numel() == 1)
        if not is_number and value is not None:
            raise InputError(f"The probe {title} must return one number for each name, which its {key} is not.")
    numbers = {key: value.item() if hasattr(value, "item") else value for key, value in found.items()}
    return {f"{name}/{key}" if name else str(key): float(value) for key, value in numbers.items() if value is not None}
