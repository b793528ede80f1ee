"""verdict.json, and the comparisons that are shown beside it without a verdict."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd

from bench.experiment import judge
from bench.results.study import LEAST_WORKLOADS

HYPOTHESES: dict[str, Callable[[pd.DataFrame, str], judge.Verdict]] = {"h1": judge.h1, "h2": judge.h2, "h3": judge.h3}
OUTCOMES = ("ratio", "speedup")


def verdicts(paper: pd.DataFrame, control: pd.DataFrame, rules: Sequence[str]) -> dict[str, Any]:
    """`paper` compares SGD with AdaGrad, and `control` AdaGrad-Norm with AdaGrad. The `loss` rule is the headline.

    Holm's correction runs over every hypothesis, outcome and rule that gets a verdict. The paper is about training, so
    a study without the `loss` rule tests nothing. `judged` says whether any test had the workloads for a verdict.
    """
    if "loss" not in rules:
        paper, control = paper[:0], control[:0]
    tables = {"h1": paper, "h2": paper, "h3": control}
    tests = {
        (rule, name, outcome): HYPOTHESES[name](table[table["rule"] == rule], outcome)
        for rule in rules
        for name, table in tables.items()
        for outcome in OUTCOMES
    }
    by_rule: dict[str, dict[str, Any]] = {rule: {} for rule in rules}
    for (rule, name, outcome), found in judge.corrected(tests).items():
        by_rule[rule].setdefault(name, {})[outcome] = {"verdict": found.verdict} | asdict(found)
    for rule in rules:
        by_rule[rule] |= _unjudged(paper[paper["rule"] == rule], control[control["rule"] == rule])
    headline = by_rule.get("loss") or by_rule[rules[0]]
    judged = any(test.workloads >= LEAST_WORKLOADS and not math.isnan(test.p) for test in tests.values())
    return {**{name: headline[name] for name in HYPOTHESES}, "rules": by_rule, "judged": judged}


def changed_verdicts(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[dict[str, str]]:
    """The tests that are in both of two verdict.json files, and whose verdicts differ."""
    return [
        {"hypothesis": name, "rule": rule, "outcome": outcome, "before": was, "after": now}
        for rule in after["rules"]
        if rule in before["rules"]
        for name in HYPOTHESES
        for outcome in OUTCOMES
        for was, now in [[found["rules"][rule][name][outcome]["verdict"] for found in (before, after)]]
        if was != now
    ]


def _unjudged(paper: pd.DataFrame, control: pd.DataFrame) -> dict[str, Any]:
    def figures(found: judge.Verdict) -> dict[str, Any]:
        return {key: value for key, value in asdict(found).items() if key != "p_holm"}

    return {
        "h1_against_adagrad_norm": {outcome: figures(judge.h1(control, outcome)) for outcome in OUTCOMES},
        "h2_against_adagrad_norm": {outcome: figures(judge.h2(control, outcome)) for outcome in OUTCOMES},
        "winners": {outcome: _winners(paper, outcome) for outcome in OUTCOMES},
    }


def _winners(paper: pd.DataFrame, outcome: str) -> dict[str, dict[str, int]]:
    """Conditions by predicted winner, then by measured winner. A tie is an interval that holds 1."""
    known = paper.dropna(subset=["predicted", outcome])
    measured = np.where(known[f"{outcome}_low"] > 1, "adagrad", np.where(known[f"{outcome}_high"] < 1, "sgd", "tie"))
    predicted = np.where(known["predicted"] > 1, "adagrad", "sgd")
    return {
        guess: {
            result: int(((predicted == guess) & (measured == result)).sum()) for result in ("adagrad", "tie", "sgd")
        }
        for guess in ("adagrad", "sgd")
    }
