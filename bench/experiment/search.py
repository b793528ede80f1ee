"""Spend an arm's budget of trials on quasi-random settings from its ranges."""

import inspect
import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from scipy.stats import qmc

from bench.config import plugins
from bench.config.settings import Settings
from bench.engine.optimizers import FALLBACK_LR, usual_lr
from bench.experiment.design import STEP_SIZE, Arm, Protocol, Range

SPAN = 100.0  # a step size with no range is sought within this factor of its default
MARGIN = 0.1  # the share of a range, at each end, that counts as its edge
BITS = 14  # the sequence has 2¹⁴ points, enough to spare those that repeat a setting


@dataclass(frozen=True)
class Draw:
    """One trial's setting."""

    variant: str  # the words of its values other than the step size
    settings: Settings
    values: dict[str, float]  # of the keys that have a range


def starting_rates(arm: Arm) -> dict[str, float] | None:
    """The step size around which each variant is tuned, or None if the file or the optimizer leaves no choice."""
    centres = {words: settings.lr or usual_lr(settings.optim) for words, settings in arm.variants.items()}
    if arm.rates is not None or not any(centres.values()):
        return None
    return {words: centre or FALLBACK_LR for words, centre in centres.items()}


def ranges_of(arm: Arm, protocol: Protocol) -> dict[str, Range]:
    """What a budget searches, with the step size first. An argument that is annotated `int` takes whole numbers."""
    if not protocol.budget:
        return {}
    centres = [*(starting_rates(arm) or {}).values()]
    ranges = {STEP_SIZE: Range(min(centres) / SPAN, max(centres) * SPAN, log=True)} if centres else {}
    arguments = inspect.signature(plugins.resolve("optim", arm.settings.optim.target)).parameters
    whole = {f"optim.{name}" for name, argument in arguments.items() if argument.annotation in (int, "int")}
    return ranges | {key: replace(own, whole=own.whole or key in whole) for key, own in arm.ranges.items()}


def sequence(dimensions: int, seed: int) -> Iterator[list[float]]:
    """Sobol's points in the unit cube. Any first 2ᵐ of them put one value of each coordinate in each 2⁻ᵐ of its range.

    They are shifted digit by digit, with Python's own generator, whose numbers no release of a library changes.
    """
    generator, size = random.Random(seed), 2**BITS
    shifts = [int(generator.random() * size) for _ in range(dimensions)]
    for point in qmc.Sobol(dimensions, scramble=False).random_base2(BITS):
        yield [((int(place * size) ^ shift) + 0.5) / size for place, shift in zip(point, shifts, strict=True)]


def draws(arm: Arm, protocol: Protocol) -> list[Draw]:
    """The arm's first `budget` distinct settings, or all if it has fewer. A larger budget only adds to them.

    The values of its comma lists, step sizes too, take one more dimension of the sequence.
    """
    ranges, found = ranges_of(arm, protocol), dict[tuple[str, float | None], Draw]()
    listed = list(itertools.product(arm.variants.items(), arm.rates or [None]))
    for *places, last in sequence(len(ranges) + 1, protocol.tuning_seeds[0]):
        if len(found) == protocol.budget or (not ranges and len(found) == len(listed)):
            break
        (words, settings), lr = listed[int(last * len(listed))]
        values = {key: own.at(place) for (key, own), place in zip(ranges.items(), places, strict=True)}
        settings = replace(settings, lr=lr).having(values)
        variant = " ".join(filter(None, [words, *settings.words(key for key in values if key != STEP_SIZE)]))
        found.setdefault((variant, settings.lr), Draw(variant, settings, values))
    return list(found.values())


def edges(chosen: Draw, tried: Sequence[Draw], ranges: dict[str, Range]) -> dict[str, str]:
    """The keys whose chosen value is "low" or "high": in the outer tenth of its range, or with no trial beyond it."""
    found = {}
    for key, value in chosen.values.items():
        others = [draw.values[key] for draw in tried]
        if value <= max(min(others), ranges[key].at(MARGIN)):
            found[key] = "low"
        elif value >= min(max(others), ranges[key].at(1 - MARGIN)):
            found[key] = "high"
    return found
