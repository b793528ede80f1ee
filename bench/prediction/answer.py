"""A prediction: its figures, its sentences and its files."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bench import __version__
from bench.prediction.check import PAIRS, SHORTEST_RACE, STUDY_FILE, STUDY_RUNS, Check
from bench.prediction.formula import Estimate, Formula
from bench.prediction.layers import by_layer, reasons
from bench.prediction.profile import PRETRAINED, Profile
from bench.prediction.race import Race
from bench.prediction.scales import GRADIENTS, Scales, Sizes
from bench.probes.geometry import Geometry
from bench.reporting.style import render
from bench.reporting.wording import counted, listed, number, rounded
from bench.results.files import write_bytes, write_json

if TYPE_CHECKING:
    from matplotlib.figure import Figure

RECORD, FIGURE = "prediction.json", "prediction.png"
NAMES = {"sgd": "SGD", "adagrad": "AdaGrad", "momentum": "momentum", "adam": "Adam"}
PAPER = {"r1": "R₁", "r2": "R₂", "kappa": "κ"}
WIDTH = 100  # of a line of text


@dataclass(frozen=True, repr=False)
class Prediction:
    """`adagrad` is over SGD, and `adam` over SGD with momentum 0.9. Printing it gives its `summary`."""

    title: str
    formula: Formula
    profile: Profile
    scales: Scales
    race: Race | None = None
    geometry: Geometry | None = None  # if curvature was asked for
    notes: tuple[str, ...] = ()  # on the model and its data
    check: Check | None = None  # if the workload was given in words

    @property
    def adagrad(self) -> Estimate:
        return self.estimates["adagrad"]

    @property
    def adam(self) -> Estimate:
        return self.estimates["adam"]

    @property
    def estimates(self) -> dict[str, Estimate]:
        return {name: self.formula.estimate(name, self.profile.figures, name in self.raced) for name in PAIRS}

    @property
    def raced(self) -> dict[str, float]:
        """The race's own speed-up, for each pair of which it tells something."""
        return {name: self.race.speedup(name) for name in PAIRS if self.race.tells(name)} if self.race else {}

    @property
    def step_sizes(self) -> dict[str, float | None]:
        """Each optimizer's best in the race. None for one that learned at no step size that was tried."""
        return {name: entrant.lr for name, entrant in self.race.entrants.items()} if self.race else {}

    @property
    def unlike(self) -> list[str]:
        """What this workload has that none of the tested ones had."""
        return self.formula.unlike(self.profile.figures, self.profile.kinds)

    @property
    def layers(self) -> dict[str, Sizes]:
        """The parameters that have a gradient, by layer."""
        return by_layer(self.scales)

    @property
    def paper(self) -> dict[str, float | None]:
        """R₁, R₂ and κ at the start, if curvature was asked for. One that is undefined is None or NaN."""
        found = self.geometry.metrics(self.profile.figures["steps"]) if self.geometry else None
        return {} if found is None else {name: found.get(f"predict/{name}") for name in PAPER}

    @property
    def cost(self) -> dict[str, float]:
        """In minibatch gradients, but for the curvature's. A loss with no gradient counts as a third."""
        entrants = self.race.entrants.values() if self.race else ()
        return {
            "gradients": GRADIENTS,
            "race_runs": sum(entrant.runs for entrant in entrants),
            "total": round(GRADIENTS + sum(entrant.cost for entrant in entrants)),
            "study": len(NAMES) * STUDY_RUNS * self.profile.figures["steps"],
        }

    @property
    def facts(self) -> str:
        figures, full = self.profile.figures, "full batches" in self.profile.kinds
        batch = "full batches" if full else f"batches of {figures['batch_size']:,}"
        return (
            f"{counted(self.scales.whole.parameters, 'parameter')}, {counted(int(figures['steps']), 'step')}, {batch}"
        )

    def summary(self) -> str:
        """The answer in plain sentences."""
        parts = [
            [f"{self.title}: {self.facts}"],
            [_sentence(name, estimate) for name, estimate in self.estimates.items()],
            self._warning(),
            [" ".join(reasons(self.scales))],
            self._race(),
            self._paper(),
            [*(f"Note: {note}" for note in self.notes), self._cost()],
        ]
        wrapper = textwrap.TextWrapper(WIDTH, break_long_words=False, break_on_hyphens=False)
        return "\n\n".join(text for part in parts if (text := "\n".join(map(wrapper.fill, part))))

    def plot(self) -> Figure:
        from bench.prediction.figure import prediction_figure

        return prediction_figure(self)

    def record(self) -> dict[str, Any]:
        """What prediction.json holds."""
        record: dict[str, Any] = {
            name: asdict(estimate) | {"baseline": PAIRS[name], "verdict": estimate.verdict}
            for name, estimate in self.estimates.items()
        }
        layers = [
            {"layer": name, "parameters": own.used, "rms": own.rms, "spread": own.spread}
            for name, own in self.layers.items()
        ]
        record |= {"workload": self.title, "unlike": self.unlike, "figures": self.profile.figures, "layers": layers}
        return record | {"step_sizes": self.step_sizes, "paper": self.paper, "cost": self.cost, "version": __version__}

    def save(self, folder: str | PathLike[str]) -> Path:
        """Write the record, the figure and any checking study, in place of earlier ones. Returns the figure's path."""
        folder = Path(folder).expanduser()
        write_json(folder / RECORD, self.record())
        write_bytes(folder / FIGURE, render(self.plot(), "png"))
        if self.check:
            self.check.save(folder)
        else:  # an earlier prediction's would check another workload
            (folder / STUDY_FILE).unlink(missing_ok=True)
        return folder / FIGURE

    def __repr__(self) -> str:
        return self.summary()

    def _warning(self) -> Iterator[str]:
        if self.unlike:
            study = "the checking study" if self.check else "a study"
            advice = f"Add a race, or run {study}," if self._could_race else f"Run {study}"
            yield (
                f"Warning: this is unlike all {self.formula.workloads} workloads that the formula was fitted on. It "
                f"has {listed(self.unlike)}. The intervals may be too narrow. {advice} before you rely on them."
            )
        if PRETRAINED in self.unlike:
            yield "On pretrained models the estimates have proved too high: see docs/pretrained.md."

    @property
    def _could_race(self) -> bool:
        return not self.race and self.profile.figures["steps"] >= SHORTEST_RACE

    def _race(self) -> Iterator[str]:
        if self.race:
            found = [f"{rounded(speedup)} for {NAMES[name]}" for name, speedup in self.raced.items()]
            gave = f"gave {'speed-ups' if found[1:] else 'a speed-up'} of {listed(found)}" if found else "had no result"
            yield f"A race of {self.race.steps:,} steps {gave}. Step sizes to start from:"
            for name, entrant in self.race.entrants.items():
                edge = "" if entrant.bracketed else " (the search ended before it had tried both neighbours)"
                yield f"  optim={name} " + (
                    f"optim.lr={entrant.lr:.3g}{edge}" if entrant.lr else "never lowered the loss"
                )
            for name in (name for name in PAIRS if name not in self.raced):
                yield f"Neither {NAMES[name]} nor {NAMES[PAIRS[name]]} learned, so that estimate leaves the race out."
        if "adam" in self.raced:
            yield "With a race, Adam's interval has proved too narrow on new workloads: see docs/predict.md."

    def _paper(self) -> Iterator[str]:
        if self.geometry:
            found = listed(f"{PAPER[name]} = {number(value)}" for name, value in self.paper.items())
            yield (
                f"The paper's figures at the start are {found}. R₁ and R₂ above 1 favour AdaGrad's bound on ‖∇F‖₁, "
                "and the paper assumes κ ≪ 1. They are no speed-ups, and do not enter the prediction."
            )
            yield from (f"Note: {caveat}." for caveat in self.geometry.caveats)

    def _cost(self) -> str:
        cost, besides = self.cost, ", besides the curvature" * bool(self.geometry)
        if not self.race:
            advice = " A race would sharpen the answer." * self._could_race
            return f"Cost: {cost['gradients']} minibatch gradients{besides}.{advice}"
        return (
            f"Cost: {cost['total']:,} minibatch gradients with the race's {cost['race_runs']} runs{besides}. That is "
            f"{cost['total'] / cost['study']:.1%} of the {cost['study']:,} that the checking study needs at least."
        )


def _sentence(name: str, estimate: Estimate) -> str:
    ours, theirs, times = NAMES[name], NAMES[PAIRS[name]], rounded(estimate.speedup)
    interval = f"80% interval: {rounded(estimate.low)} to {rounded(estimate.high)}"
    if estimate.verdict == "no gain":
        return f"Expect no gain from tuned {ours} over tuned {theirs}: a speed-up of {times} ({interval})."
    doubt = " So it may gain nothing." * (estimate.verdict == "likely gain")
    return f"Tuned {ours} should need {times} times fewer steps than tuned {theirs} ({interval}).{doubt}"
