"""A study's answer in plain words, from its verdict and its tables."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import pandas as pd

from bench.reporting import dial_findings, predictor_scores
from bench.reporting.question import FEW, assumptions, bears_on_the_paper, has_hypotheses, headline, is_ranked, question
from bench.reporting.results_table import budget_in_words
from bench.reporting.table import Row
from bench.reporting.wording import HYPOTHESES, OUTCOMES, counted, interval, listed, measured_outcomes
from bench.results.study import LEAST_WORKLOADS, Study


def answer(study: Study) -> list[str]:
    """Short paragraphs of plain text. The first is the headline. Names in them are the user's, and not escaped."""
    total = len(study.manifest["conditions"])
    if not (finished := study.results["condition"].nunique()):
        return [f"There is no answer yet: 0 of {counted(total, 'condition')} finished.", *_failures(study)]
    if study.outcomes.empty:
        return ["There is no answer: every optimizer failed."]
    if study.conditions.empty and study.verdict["suspect"]:
        return ["There is no answer: a faulty release stored these results. The study's command trains them again."]
    asked, ranking = question(study), [*_ranking(study), *_pairs(study)] if is_ranked(study) else []
    if len(study.dials):
        verdicts = list(dial_findings.sentences(study.dials))
    else:
        verdicts = [*_verdicts(study), *_winners(study)] if bears_on_the_paper(study) else []
    first, *rest = {
        "paper": [*verdicts, *ranking],
        "predictors": [*predictor_scores.sentences(study.predictors), *verdicts, *ranking],
        "ranking": [*ranking, *(verdicts if len(study.dials) else verdicts[:1])],
    }[asked]
    if finished < total:
        first = f"So far, with {finished} of {total} conditions finished: {first}"
    return [first, *rest, *_failures(study), *_cautions(study)]


def _verdicts(study: Study) -> Iterator[str]:
    verdict = study.verdict
    if not has_hypotheses(study):
        return
    if not any(condition["judged"] for condition in study.manifest["conditions"]):
        yield "This study shows its workloads beside the paper's prediction, and leaves them all out of a verdict."
        return
    workloads = max(verdict["h1"][outcome]["workloads"] for outcome in OUTCOMES)
    if workloads < LEAST_WORKLOADS:
        yield (
            f"There is no verdict on the paper's prediction: that takes {LEAST_WORKLOADS} judged workloads, finished "
            f"in every basis, and this study has {workloads}."
        )
        return
    outcomes = measured_outcomes(study.conditions)
    by_rule = {
        rule: {name: {outcome: found[name][outcome] for outcome in outcomes} for name in HYPOTHESES}
        for rule, found in verdict["rules"].items()
    }
    yield _headline(by_rule["loss"])
    yield from (_hypothesis(name, found) for name, found in by_rule["loss"].items())
    if len(by_rule) > 1:
        yield _rules(by_rule)
    if "ratio" not in outcomes:
        yield "These verdicts are on the speed-up alone. The paper bounds ‖∇F‖₁, which this study did not measure."


def _headline(verdict: Row) -> str:
    """H1 and H2 test the paper. H3 is not its claim."""
    places = {"h1": "across workloads", "h2": "under a change of basis"}
    words = {test["verdict"] for name in places for test in verdict[name].values()}
    if words == {"inconclusive"}:
        return "This study cannot tell whether AdaGrad's advantage appears where the paper predicts it."
    if words == {"supported"}:
        return f"AdaGrad's advantage appears where the paper predicts it, both {listed(places.values())}."
    if "contradicted" not in words:
        opening = "The paper's prediction holds in part"
    else:
        opening = "The evidence is mixed" if "supported" in words else "The evidence is against the paper's prediction"
    return f"{opening}: " + "; ".join(f"{place} it is {_words(verdict[name])}" for name, place in places.items()) + "."


def _words(found: Row) -> str:
    if len(words := {test["verdict"] for test in found.values()}) == 1:
        return words.pop()
    return " but ".join(f"{found[outcome]['verdict']} for the {label}" for outcome, label in OUTCOMES.items())


def _hypothesis(name: str, found: Row) -> str:
    claim = f"It says that {HYPOTHESES[name]}."
    if any(test["p"] is None for test in found.values()):
        needs = {"h2": "two bases", "h3": "AdaGrad-Norm and the plain basis"}.get(name, "predictions")
        return f"{name.upper()} is untested: it needs workloads with {needs}. {claim}"
    agree = len({test["verdict"] for test in found.values()}) == 1
    result = f"{name.upper()} is {_words(found)}, on {counted(found['speedup']['workloads'], 'workload')}"
    return f"{result}. {claim}" if agree else f"{result}: the outcomes disagree. {claim}"


def _rules(by_rule: Mapping[str, Row]) -> str:
    changes, verdict = [], by_rule["loss"]
    for rule, found in by_rule.items():
        if changed := [name for name in HYPOTHESES if _words(found[name]) != _words(verdict[name])]:
            words = (f"{name.upper()} is {_words(found[name])}" for name in changed)
            changes.append(f"Under the {rule} rule, {listed(words)}.")
    if changes:
        return f"These verdicts tune for the final loss, and the tuning rules disagree. {' '.join(changes)}"
    return f"The tuning rules ({', '.join(by_rule)}) agree on every verdict."


def _winners(study: Study) -> Iterator[str]:
    """Over all conditions, judged or not. A winner is clear if the interval excludes 1."""
    table = study.conditions
    covered = table[(table["rule"] == "loss") & table["predicted"].notna()]
    for (baseline, challenger), rows in covered.groupby(["baseline", "challenger"], sort=False):
        scores, favoured = [], rows["predicted"] > 1
        for outcome, label in OUTCOMES.items():
            ahead, behind = rows[f"{outcome}_low"] > 1, rows[f"{outcome}_high"] < 1
            if clear := (ahead | behind).sum():
                scores.append(f"{(ahead & favoured | behind & ~favoured).sum()} of {clear} conditions for the {label}")
        if scores:
            yield f"Where {challenger} or {baseline} clearly wins, the prediction names the winner in {listed(scores)}."


def _ranking(study: Study) -> Iterator[str]:
    ranking, baseline = study.ranking, study.manifest["baseline"]
    rows = headline(study, ranking).to_dict("records")
    if not rows:
        yield "There is no ranking: no condition has sound results of every optimizer."
        return
    if len(rows) < 2:
        yield f"{baseline} is the only optimizer, so there is nothing to compare."
        return
    scores = headline(study, study.results)
    firsts = ranking[(ranking["rank"] == 1) & (ranking["optimizer"] != rows[0]["optimizer"])].to_dict("records")
    yield " ".join(
        [
            f"{rows[0]['optimizer']} ranks first of {len(rows)} optimizers{_margin(rows, scores)}.",
            *(f"Under the {row['rule']} tuning rule, {row['optimizer']} does." for row in firsts),
        ]
    )
    tied = scores.loc[scores["optimizer"] == rows[0]["optimizer"], "tied"]
    if rows[0]["by"] == "held_out" and len(tied) > 1:
        share = f"{tied.sum()} of {counted(len(tied), 'condition')}"
        yield f"{rows[0]['optimizer']} is best, or tied with the best, in {share}."
    yield budget_in_words(study)
    if len(rows) > FEW or rows[0]["by"] == "held_out":
        return
    ranked = {row["optimizer"] for row in rows}
    left_out = [arm["condition"] for arm in study.verdict.get("suspect", ()) if arm["optimizer"] in ranked]
    compared = study.conditions[(study.conditions["rule"] == "loss") & ~study.conditions["condition"].isin(left_out)]
    for row in rows:
        if len(own := compared[compared["challenger"] == row["optimizer"]]):
            yield _against(row, baseline, own, bears_on_the_paper(study))


def _margin(rows: Sequence[Row], scores: pd.DataFrame) -> str:
    """A lead is clear if the two intervals do not overlap. In a single condition, the table's ties decide."""
    first, second, *_ = rows
    if first["by"] == "held_out":
        close = [row["optimizer"] for row in rows[1:] if row["mean_rank_low"] <= first["mean_rank_high"]]
        found = f" on held-out data, with a mean rank of {first['mean_rank']:.1f}"
        found += f" over {first['workloads']} workloads" * (first["workloads"] > 1)
        if scores["condition"].nunique() == 1:
            tied = set(scores.loc[scores["tied"], "optimizer"])
            close, found = [row["optimizer"] for row in rows[1:] if row["optimizer"] in tied], " on held-out data"
        names = close if len(close) <= 3 else [*close[:2], f"{len(close) - 2} more"]
        return found + (f", but not clearly ahead of {listed(names)}" if close else "")
    ours, theirs = (row["lost"] + row["failed"] for row in (first, second))
    if ours < theirs:
        return f", with {counted(ours, 'condition')} lost outright to {theirs} for {second['optimizer']}"
    unit = "gradient evaluations" if any(row["gradients_per_step"] > 1 for row in rows) else "steps"
    if first["speedup_gradients_low"] > second["speedup_gradients_high"]:
        return f" in {unit} to a given loss"
    return f" in {unit} to a given loss, but not clearly ahead of {second['optimizer']}"


def _against(row: Row, baseline: str, conditions: pd.DataFrame, with_ratio: bool) -> str:
    """The means of ranking.csv, and the conditions whose interval lies wholly above or below 1."""
    parts = []
    for outcome, label in [*reversed(measured_outcomes(conditions).items())][: 1 + with_ratio]:
        ahead, behind = (conditions[f"{outcome}_low"] > 1).sum(), (conditions[f"{outcome}_high"] < 1).sum()
        figure = interval(row[outcome], row[f"{outcome}_low"], row[f"{outcome}_high"])
        parts.append(f"a mean {label} of {figure} (clearly ahead in {ahead}, behind in {behind})")
    found = f"Against {baseline}, over {counted(len(conditions), 'condition')}, {row['optimizer']} has {listed(parts)}."
    if 0 < (lost := conditions["speedup"].isin([0, math.inf]).sum()) < len(conditions):
        found += f" The means leave out {counted(lost, 'condition')} that one side lost on every seed."
    return found


def _pairs(study: Study) -> Iterator[str]:
    pairs = headline(study, study.pairs).groupby(["baseline", "challenger"], sort=False)
    for (baseline, challenger), rows in pairs:
        ahead, behind = (rows["speedup_low"] > 1).sum(), (rows["speedup_high"] < 1).sum()
        yield (
            f"Against {baseline}, {challenger} is clearly faster in {ahead} of {counted(len(rows), 'condition')}, and "
            f"clearly slower in {behind}."
        )


def _failures(study: Study) -> Iterator[str]:
    """Without the errors, which may hold anything, and so stay on this machine."""
    if counts := Counter(arm["optimizer"] for arm in study.verdict["failed"]):
        found = (f"{name} in {counted(count, 'condition')}" for name, count in counts.items())
        yield f"Failed with an error: {listed(found)}."


def _cautions(study: Study) -> Iterator[str]:
    outcomes, table, results = study.outcomes, study.conditions, study.results
    affected = {
        "results of a faulty release are left out": outcomes.loc[outcomes["status"] == "suspect", "condition"],
        "a run diverged on a fresh seed": outcomes.loc[outcomes["status"] == "diverged", "condition"],
        "a speed-up is only a bound": table.loc[table["speedup_bound"].isin(["lower", "upper"]), "condition"],
        "a chosen value lies at the edge of its range": results.loc[results["edges"] != "", "condition"],
    }
    if bears_on_the_paper(study):
        affected["an assumption of the paper is broken"] = assumptions(study)["condition"]
    found = [f"{what} in {counted(names.nunique(), 'condition')}" for what, names in affected.items() if len(names)]
    if found:
        yield f"Take care: {listed(found)}."
