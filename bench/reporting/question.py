"""What a study asks, which decides what its page, its summary and its W&B Report open with, and what they leave out."""

from typing import Literal

import pandas as pd

from bench.reporting.style import Look, nth_look
from bench.results.study import Study

FEW = 4  # optimizers. Up to so many, each one's comparison with the baseline is spelled out


def question(study: Study) -> Literal["paper", "predictors", "ranking"]:
    """Does the paper's prediction hold, which predictor is best, or which optimizer is best?

    The first needs the paper's optimizers alone, and their probes. Only a study of predictors runs a race.
    """
    predicts = "predict/ratio" in study.geometry and study.geometry["predict/ratio"].notna().any()
    if _has_only_the_papers_optimizers(study) and (predicts or len(study.dials)):
        return "paper"
    return "predictors" if study.manifest["protocol"].get("race") and len(study.predictors) else "ranking"


def bears_on_the_paper(study: Study) -> bool:
    """Whether the paper's prediction, and so its assumptions, have a place in the report."""
    return question(study) != "ranking" or study.verdict["judged"] or len(study.dials) > 0


def has_hypotheses(study: Study) -> bool:
    return {"sgd", "adagrad"} <= methods(study) and "loss" in study.manifest["protocol"]["rules"]


def is_ranked(study: Study) -> bool:
    """The doses of dials are chosen to favour either side, so a mean over them says nothing of SGD and AdaGrad."""
    return study.dials.empty or not _has_only_the_papers_optimizers(study)


def methods(study: Study) -> set[str | None]:
    return {arm["method"] for condition in study.manifest["conditions"] for arm in condition["arms"].values()}


def headline(study: Study, table: pd.DataFrame) -> pd.DataFrame:
    """The table's rows under the rule that gives the study's results."""
    return table[table["rule"] == study.verdict["headline"]]


def assumptions(study: Study) -> pd.DataFrame:
    """The remarks on broken assumptions, of the optimizers that the paper is about."""
    arms = study.manifest["conditions"][0]["arms"]
    covered = study.remarks["optimizer"].isin([name for name, arm in arms.items() if arm["method"]])
    return study.remarks[(study.remarks["kind"] == "assumption") & covered]


def optimizers(study: Study) -> list[str]:
    """From the best, and then any that have no rank."""
    names = study.manifest["conditions"][0]["arms"]
    return list(dict.fromkeys([*headline(study, study.ranking)["optimizer"], *names]))


def optimizer_looks(study: Study) -> dict[str, Look]:
    """From the best. A look follows the place in the study's file, so it stays when optimizers are appended."""
    baseline = study.manifest["baseline"]
    order = [name for name in study.manifest["conditions"][0]["arms"] if name != baseline]
    order.insert(1, baseline)  # so the baseline and AdaGrad look the same in every study
    return {name: nth_look(order.index(name)) for name in optimizers(study)}


def short_names(study: Study) -> dict[str, str]:
    """For each condition. The basis is left out if all are plain."""
    conditions = study.manifest["conditions"]
    ending = " / plain" * all(condition["name"].endswith(" / plain") for condition in conditions)
    return {condition["name"]: condition["name"].removesuffix(ending) for condition in conditions}


def _has_only_the_papers_optimizers(study: Study) -> bool:
    return has_hypotheses(study) and methods(study) <= {"sgd", "adagrad", "adagrad_norm"}
