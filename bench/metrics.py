"""What each column of metrics.csv is. The terminal, the figures, the tables and W&B all ask here.

A column that is not listed, such as a user's probe or a problem's score, gets a default and is shown like any other.
A new predictor is one entry with a formula, and is then worked out for stored runs and studies too.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Literal

from bench.theory import predictors as paper

Row = Mapping[str, float]
Scale = Literal["log", "linear", "percent", "count"]
HELD_OUT = ("test", "validation")
EVALUATIONS = "gradient_evaluations"  # of training so far. A row has it only where it differs from the step.


class Detail(IntEnum):
    """How much a view has room for. Each level includes the ones before it."""

    BRIEF = 0  # a line for each run of a sweep
    SUMMARY = 1  # the end of a run, the tables and curves of a report, and W&B's panels
    FIGURE = 2  # a run's figure
    FILE = 3  # metrics.csv alone


@dataclass(frozen=True)
class Metric:
    key: str  # one that ends in /* stands for every column with that prefix, and the rest of its name fills {}
    label: str
    symbol: str = ""  # a short form, for a legend or a heading
    panel: str = ""  # the title of the chart that it shares with others
    detail: Detail = Detail.SUMMARY
    scale: Scale = "log"
    # From the row's other columns, `d`, the run's `steps` and its `first_loss`. It makes the metric a predictor.
    formula: Callable[[Row], float] | None = None
    ranked_as: str = ""  # a predictor's column in conditions.csv, if it has no formula or its key does not name it

    @property
    def short(self) -> str:
        return self.symbol or self.label

    @property
    def predictor(self) -> bool:
        """Whether a study records its value at the start, and ranks how well that predicts the outcomes."""
        return bool(self.formula or self.ranked_as)

    @property
    def column(self) -> str:
        """Its name in a study's tables."""
        return self.ranked_as or self.key.removeprefix("predict/").replace("/", "_")

    def is_log(self, values: Iterable[float]) -> bool:
        """Whether these values go on a logarithmic axis. A loss, for one, may be negative."""
        return self.scale == "log" and not any(value < 0 for value in values)

    def text(self, value: float | None) -> str:
        if value is None or math.isnan(value):
            return "–"
        return format(value, {"percent": ".1%", "count": ",.0f"}.get(self.scale, ".3g"))


@dataclass(frozen=True)
class Candidate:
    """A column of conditions.csv that a study scores as a predictor of its outcomes."""

    column: str
    label: str
    is_log: bool = True
    sign: int = 0  # the direction in which the outcome is claimed to move as it grows; 0: either
    needs: tuple[str, ...] | None = ()  # the columns of `costs` that count its work, and "race"; None: not known
    is_ratio: bool = False  # whether it guesses the outcome itself, with nothing fitted


def _fair_density(row: Row) -> float:
    """φ̃(L) with λ in place of ‖L‖∞, since SGD's bound needs only λ."""
    return row["curvature/l1"] / (row["d"] * row["curvature/lambda_max"])


def _gap(row: Row) -> float:
    """Δ = F(w₁) − F*, taking F* = 0. A negative loss shows that to be wrong, and Δ is then unknown."""
    return math.nan if row.get("loss", 0) < 0 else row["first_loss"]


BRIEF, SUMMARY, FIGURE, FILE = Detail
PANELS = ("Loss", "Accuracy", "Gradient and noise", "Curvature", "Densities", "Predictors")
LOSS, ACCURACY, NORMS, CURVATURE, DENSITIES, PREDICTORS = PANELS

# Every metrics.csv starts with these, measured or not.
_ALWAYS = [
    Metric("step", "step", detail=FILE, scale="count"),
    Metric("loss", "training loss F", "loss", LOSS, BRIEF),
    Metric("test/loss", "test loss", panel=LOSS),
    Metric("test/accuracy", "test accuracy", panel=ACCURACY, detail=BRIEF, scale="percent"),
    Metric("grad/l1", "gradient norm ‖∇F‖₁", "‖∇F‖₁", NORMS),
    Metric("grad/l2", "‖∇F‖₂", detail=FILE),
    Metric("grad/phi", "gradient density φ(∇F)", "φ(∇F)", DENSITIES, BRIEF, ranked_as="grad_phi"),
    Metric("noise/l1", "noise ‖σ‖₁", "‖σ‖₁", NORMS, FIGURE),
    Metric("noise/l2", "‖σ‖₂", detail=FILE),
    Metric("noise/phi", "noise density φ(σ)", "φ(σ)", DENSITIES, ranked_as="noise_phi"),
    Metric("curvature/l1", "smoothness ‖L‖₁", "‖L‖₁", CURVATURE, FIGURE),
    Metric("curvature/l1_lower", "lower bound on ‖L‖₁", detail=FILE),
    Metric("curvature/linf", "smoothness ‖L‖∞", "‖L‖∞", CURVATURE, FIGURE),
    Metric("curvature/phi_tilde", "curvature density φ̃(L)", "φ̃(L)", DENSITIES, ranked_as="curvature_phi"),
    Metric("curvature/lambda_max", "sharpness λ = ‖H‖₂", "λ", CURVATURE),
    Metric("curvature/trace", "trace of H", detail=FILE, scale="linear"),
    Metric("predict/r1", "R₁", panel=PREDICTORS, formula=lambda r: paper.r1(r["grad/phi"], r["curvature/phi_tilde"])),
    Metric(
        "predict/r2",
        "R₂",
        panel=PREDICTORS,
        formula=lambda r: paper.r2(r["grad/phi"], r["noise/phi"], r["curvature/phi_tilde"]),
    ),
    Metric(
        "predict/ratio",
        "predicted ratio",
        panel=PREDICTORS,
        detail=BRIEF,
        formula=lambda r: paper.predicted_ratio(
            r["predict/r1"], r.get("predict/r2", math.nan), r["noise/l1"], r["curvature/l1"], _gap(r), r["steps"]
        ),
        ranked_as="predicted",
    ),
    Metric(
        "predict/kappa",
        "κ (the paper assumes ≪ 1)",
        "κ",
        PREDICTORS,
        formula=lambda r: paper.regime(r["noise/l1"], r["curvature/l1"], _gap(r)),
    ),
    Metric("predict/r1_fair", "fair R₁", detail=FILE, formula=lambda r: paper.r1(r["grad/phi"], _fair_density(r))),
    Metric(
        "predict/r2_fair",
        "fair R₂",
        detail=FILE,
        formula=lambda r: paper.r2(r["grad/phi"], r["noise/phi"], _fair_density(r)),
    ),
    Metric("predict/c1", "C₁", detail=FILE, formula=lambda r: paper.c1(r["curvature/phi_tilde"])),
    Metric("predict/c2", "C₂", detail=FILE, ranked_as="c2"),  # it needs the vectors, so the probe works it out
]
COLUMNS = [entry.key for entry in _ALWAYS]

METRICS = [
    *_ALWAYS,
    Metric("validation/loss", "validation loss", panel=LOSS),
    Metric("validation/accuracy", "validation accuracy", panel=ACCURACY, scale="percent"),
    Metric(EVALUATIONS, "gradient evaluations", detail=FILE, scale="count"),
    Metric("grad/examples", "examples behind ∇F and σ", detail=FILE, scale="count"),
    Metric("grad/noise_floor", "noise floor of ‖∇F‖₁", detail=FILE),
    Metric("grad/phi_rms", "density of the gradient's root mean square", "φ_rms", DENSITIES, FIGURE),
    Metric("noise/scale", "gradient noise scale, in examples", "noise scale", "Gradient noise scale"),
    Metric("noise/minibatches", "minibatches behind an estimate of σ", detail=FILE, scale="count"),
    Metric("noise/error", "relative error of a typical σᵢ", detail=FILE),
    Metric("curvature/lambda_preconditioned", "λ under the preconditioner", "preconditioned λ", CURVATURE),
    Metric("curvature/trace_error", "standard error of the trace", detail=FILE),
    Metric("curvature/examples", "examples behind the curvature", detail=FILE, scale="count"),
    Metric("curvature/products", "Hessian-vector products", detail=FILE, scale="count"),
    Metric("lambda_by_layer/*", "λ of {}", panel="λ by layer"),
    Metric("loss_by_frequency/*", "loss of frequency group {}", "group {}", "Loss by frequency"),
    Metric(
        "predict/rms", "speed-up from φ_rms^−½", "φ_rms^−½", PREDICTORS, formula=lambda r: r["grad/phi_rms"] ** -0.5
    ),
    # From bench.probes.rivals.at_start, under the name probes.extra.rivals.
    Metric("rivals/entrywise", "dλ / Σ|Hᵢⱼ|", detail=FILE, ranked_as="entrywise"),
    Metric("rivals/block_curvatures", "blocks' spread of λ", detail=FILE, scale="linear", ranked_as="block_curvatures"),
    Metric("rivals/block_gradients", "blocks' spread of ∇F", detail=FILE, scale="linear", ranked_as="block_gradients"),
    Metric("rivals/rare_share", "share of rare labels", detail=FILE, scale="linear", ranked_as="rare_share"),
    Metric("rivals/text", "is it text?", detail=FILE, scale="linear", ranked_as="is_text"),
    Metric("rivals/entrywise_products", "Hessian-vector products for dλ / Σ|Hᵢⱼ|", detail=FILE, scale="count"),
    Metric("rivals/block_products", "Hessian-vector products for the blocks' λ", detail=FILE, scale="count"),
]


_GRADIENT, _SMOOTHNESS = ("grad_examples",), ("curvature_products",)
_RATIOS = ("predicted", "rms")
# The sign and the needs of each. A predictor that is not listed may have either sign, and has no known cost.
_CLAIMS: dict[str, tuple[int, tuple[str, ...]]] = {
    **dict.fromkeys(["predicted", "r1", "r2", "r1_fair", "r2_fair", "c2"], (1, _GRADIENT + _SMOOTHNESS)),
    **dict.fromkeys(["grad_phi", "rms", "block_gradients"], (1, _GRADIENT)),
    **dict.fromkeys(["rare_share", "is_text"], (1, ())),
    "noise_phi": (-1, _GRADIENT),
    "curvature_phi": (-1, _SMOOTHNESS),
    "c1": (1, _SMOOTHNESS),
    "kappa": (0, _GRADIENT + _SMOOTHNESS),
    "entrywise": (1, ("rivals_entrywise_products",)),
    "block_curvatures": (1, ("rivals_block_products",)),
}


def metric(key: str) -> Metric:
    """By default, a score shares a panel with the same score on other data, and a probe's columns share one."""
    prefix, _, name = key.partition("/")
    for entry in METRICS:
        if entry.key == key:
            return entry
        if entry.key == f"{prefix}/*":
            return replace(entry, key=key, label=entry.label.format(name), symbol=entry.symbol.format(name))
    panel = name if prefix in HELD_OUT else prefix
    return Metric(key, key, panel=panel, detail=BRIEF, scale="percent" if key.endswith("accuracy") else "log")


def shown(keys: Iterable[str], detail: Detail = SUMMARY) -> list[Metric]:
    """Those of these columns that a view has room for, panel by panel."""
    found = [entry for entry in map(metric, dict.fromkeys(keys)) if entry.detail <= detail]
    panels = list(dict.fromkeys([*PANELS, *(entry.panel for entry in found)]))
    listed = {entry.key: place for place, entry in enumerate(METRICS)}
    return sorted(found, key=lambda entry: (panels.index(entry.panel), listed.get(entry.key, len(listed))))


def scores(keys: Iterable[str]) -> list[Metric]:
    """Those of these columns that say how well a run did: its losses, and whatever else is taken on held-out data."""
    return [entry for entry in shown(keys) if entry.key == "loss" or entry.key.partition("/")[0] in HELD_OUT]


def predictors() -> list[Metric]:
    return [entry for entry in METRICS if entry.predictor]


def costs() -> list[Metric]:
    """The counts of the probes' work, which a study records beside the predictors."""
    return [entry for entry in METRICS if entry.key.endswith(("examples", "products"))]


def candidates() -> list[Candidate]:
    """Every predictor that is measured at the start, and those that a study knows or races for itself."""
    measured = []
    for entry in predictors():
        sign, needs = _CLAIMS.get(entry.column, (0, None))
        is_log, is_ratio = entry.scale == "log", entry.column in _RATIOS
        measured.append(Candidate(entry.column, entry.short, is_log, sign, needs, is_ratio))
    return [
        *measured,
        Candidate("d", "d"),
        Candidate("batch_size", "batch size", sign=1),
        Candidate("race", "a short race", sign=1, needs=("race",), is_ratio=True),
        Candidate("rms_race", "φ_rms^−½ with race", sign=1, needs=(*_GRADIENT, "race"), is_ratio=True),
    ]


def with_predictors(row: Mapping[str, float | None], *, d: float, steps: float, first_loss: float) -> dict[str, float]:
    """The row, and each predictor that it lacks but has the columns for. An undefined figure is NaN."""
    found = {key: math.nan if value is None else value for key, value in row.items()}
    for entry in METRICS:
        if entry.formula and entry.key not in found:
            try:
                value = entry.formula({**found, "d": d, "steps": steps, "first_loss": first_loss})
            except KeyError:
                continue
            except (ArithmeticError, ValueError):
                value = math.nan
            found[entry.key] = math.nan if isinstance(value, complex) else value
    return found


def rows_with_predictors(rows: Sequence[Row], *, d: float, steps: float) -> list[dict[str, float]]:
    """The same for each row of a stored run. One negative loss voids what took F* to be 0, in the earlier rows too."""
    losses = [row.get("loss") or math.nan for row in rows]
    found = [with_predictors(row, d=d, steps=steps, first_loss=losses[0]) for row in rows]
    void = ("predict/ratio", "predict/kappa") if any(loss < 0 for loss in losses) else ()
    return [row | {key: math.nan for key in void if key in row} for row in found]
