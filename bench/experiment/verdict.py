"""verdict.json, and the comparisons that are shown beside it without a verdict."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd

from bench.experiment import judge
from bench.experiment.comparison import PREDICTORS

OUTCOMES = ("ratio", "speedup")


def verdicts(paper: pd.DataFrame, control: pd.DataFrame, rules: Sequence[str]) -> dict[str, Any]:
    """`paper` compares SGD with AdaGrad, and `control` AdaGrad-Norm with AdaGrad. The `loss` rule is the headline."""
    by_rule = {rule: _under(paper[paper["rule"] == rule], control[control["rule"] == rule]) for rule in rules}
    return {**{name: by_rule["loss"][name] for name in ("h1", "h2", "h3")}, "rules": by_rule}


def rank_predictors(paper: pd.DataFrame) -> list[dict[str, Any]]:
    """Each predictor's error in the log outcome, by a straight line fitted to the other workloads."""
    rows = []
    for rule, table in paper.groupby("rule", sort=False):
        if table["unit"].nunique() < 3:
            continue
        with np.errstate(divide="ignore", invalid="ignore"):
            features = {name: np.log(table[[name]].to_numpy(float)) for name in (*PREDICTORS, "d")}
        features |= {"constant": np.empty((len(table), 0)), "basis": pd.get_dummies(table["basis"]).to_numpy(float)}
        for outcome in OUTCOMES:
            logs = judge.bounded_logs(table[outcome].to_numpy(float))
            errors = {
                n: _held_out_error(x, logs, table["unit"].to_numpy())
                for n, x in features.items()
                if np.isfinite(x).all()
            }
            rows += [
                {"rule": rule, "outcome": outcome, "rank": rank, "predictor": name, "error": errors[name]}
                for rank, name in enumerate(sorted(errors, key=errors.__getitem__), 1)
            ]
    return rows


def _under(paper: pd.DataFrame, control: pd.DataFrame) -> dict[str, Any]:
    def unjudged(verdict: judge.Verdict) -> dict[str, Any]:
        return {key: value for key, value in asdict(verdict).items() if key != "verdict"}

    return {
        "h1": {outcome: asdict(judge.h1(paper, outcome)) for outcome in OUTCOMES},
        "h2": {
            outcome: asdict(judge.h2(paper, outcome)) | {"positive": int((judge.slopes(paper, outcome) > 0).sum())}
            for outcome in OUTCOMES
        },
        "h3": {outcome: asdict(judge.h3(control, outcome)) for outcome in OUTCOMES},
        "h1_against_adagrad_norm": {outcome: unjudged(judge.h1(control, outcome)) for outcome in OUTCOMES},
        "h2_against_adagrad_norm": {outcome: unjudged(judge.h2(control, outcome)) for outcome in OUTCOMES},
        "winners": {outcome: _winners(paper, outcome) for outcome in OUTCOMES},
    }


def _winners(paper: pd.DataFrame, outcome: str) -> dict[str, dict[str, int]]:
    """Conditions by predicted winner, then by measured winner. A tie is an interval that holds 1."""
    known = paper.dropna(subset="predicted")
    measured = np.where(known[f"{outcome}_low"] > 1, "adagrad", np.where(known[f"{outcome}_high"] < 1, "sgd", "tie"))
    predicted = np.where(known["predicted"] > 1, "adagrad", "sgd")
    return {
        guess: {
            result: int(((predicted == guess) & (measured == result)).sum()) for result in ("adagrad", "tie", "sgd")
        }
        for guess in ("adagrad", "sgd")
    }


def _held_out_error(features: np.ndarray, targets: np.ndarray, units: np.ndarray) -> float:
    matrix, errors = np.column_stack([np.ones(len(targets)), features]), np.empty(len(targets))
    for unit in np.unique(units):
        out = units == unit
        errors[out] = matrix[out] @ np.linalg.lstsq(matrix[~out], targets[~out], rcond=None)[0] - targets[out]
    return float(np.sqrt(np.square(errors).mean()))
