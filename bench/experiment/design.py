"""A study as typed values: what its file says, with every list expanded."""

import math
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from bench.config.settings import Settings

TuningRule = Literal["loss", "gradient", "validation"]  # what the chosen step size minimises
FIRST_TUNING_SEED = 1000  # comparison seeds count from 0, so adding seeds of either kind never makes them meet
STEP_SIZE = "optim.lr"


@dataclass(frozen=True)
class Range:
    """The values of one key, among which a budget of trials searches."""

    low: float
    high: float
    log: bool = False
    whole: bool = False

    def at(self, place: float) -> float:
        """The value at this share of the way. It is rounded to a thousandth of the range, so a table can print it."""
        low, high = (math.ceil(self.low), math.floor(self.high) + 1) if self.whole else (self.low, self.high)
        value = low * (high / low) ** place if self.log else low + (high - low) * place
        if self.whole:
            return min(math.floor(value), math.floor(self.high))
        width = value * math.log(high / low) if self.log else high - low
        return min(max(round(value, 3 - math.floor(math.log10(width))), low), high)


@dataclass(frozen=True)
class Score:
    """The held-out figure by which a workload is tuned under the validation rule, and reported."""

    name: str  # "accuracy" stands for validation/accuracy and test/accuracy
    higher: bool  # is better


@dataclass(frozen=True)
class Extra:
    """Coordinates z beside the network's, which add ½μ‖z‖² to its loss. They are given by the densities they make."""

    curvature: Annotated[float, Field(gt=1)]  # ‖L‖₁/‖L‖∞ of the whole problem: the coordinates that hold the curvature
    gradient: Annotated[float, Field(ge=1)] = 1.0  # the factor by which they raise φ(∇F)
    coordinates: PositiveInt = 10_000_000  # m
    start: PositiveFloat = 1e-9  # of each z, unless `gradient` displaces it


@dataclass(frozen=True)
class Arm:
    """One optimizer under one condition."""

    optimizer: str
    variants: dict[str, Settings]  # its other tuned axes, by their words; each has the grid's centre as its lr
    rates: tuple[float | None, ...] | None = None  # step sizes that the file fixed; None: they are tuned
    extra: Extra | None = None
    ranges: dict[str, Range] = field(default_factory=dict)  # by key; each variant holds the low end
    metric: Score | None = None
    test_curves: bool = False  # whether its comparison measures the held-out scores at every checkpoint

    @property
    def settings(self) -> Settings:
        return next(iter(self.variants.values()))

    @property
    def method(self) -> str | None:
        """Which of the paper's methods this is, if it is one as the paper states it."""
        name = self.settings.optim.name
        for settings in self.variants.values():
            extras = any(value for key, value in settings.optim.options.items() if key not in ("eps", "decay_on"))
            changed = settings.optim.options.get("eps", 0) > 1e-8 or settings.schedule.clip
            if extras or changed or not settings.schedule.constant or settings.optim.name != name:
                return None
        return name if name in ("sgd", "adagrad", "adagrad_norm") and self.ranges.keys() <= {STEP_SIZE} else None


@dataclass(frozen=True)
class Condition:
    """A workload in a basis, or at one dose of a dial."""

    workload: str  # with the values of its swept keys, but for the dimension, which has a column of its own
    unit: str  # with all of them: what the verdict counts as one workload
    basis: str
    judged: bool
    arms: tuple[Arm, ...]
    dataset: str = ""  # workloads that share it are no independent evidence for a predictor
    dial: str = ""
    dose: str = ""
    line: str = ""  # the workload's name in the file
    swept: dict[str, Any] = field(default_factory=dict)  # its value of each key that has a comma list

    @property
    def name(self) -> str:
        return f"{self.unit} / {self.dial} {self.dose}" if self.dial else f"{self.unit} / {self.basis}"


@dataclass(frozen=True)
class Protocol:
    """How every arm is tuned and scored."""

    tuning_seeds: tuple[int, ...]
    comparison_seeds: tuple[int, ...]
    rules: tuple[TuningRule, ...] = ("loss", "gradient")
    grid: int = 7  # step sizes at the start
    grid_limit: int = 31
    gate: float = 0.9
    confirming_seeds: tuple[int, ...] = ()  # for the leading step sizes
    race: int | None = None  # steps of a short race, which is run as a predictor
    budget: int | None = None  # trials of each optimizer, by quasi-random search; None: grids

    @property
    def first_rule(self) -> TuningRule:
        """The rule whose choice is followed with every probe."""
        return self.rules[0]


@dataclass(frozen=True)
class Design:
    name: str
    conditions: tuple[Condition, ...]
    baseline: str
    protocol: Protocol
    pairs: tuple[tuple[str, str], ...] = ()  # further comparisons, each a baseline and its challenger


@dataclass(frozen=True)
class LocalLauncher:
    workers: PositiveInt | None = None
    threads: PositiveInt = 1
