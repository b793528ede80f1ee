"""The tables of a study's report."""

from collections.abc import Iterator

import pandas as pd

from bench import metrics
from bench.reporting.geometry_charts import measured
from bench.reporting.question import assumptions, bears_on_the_paper, headline, optimizers
from bench.reporting.results_table import budget_in_words
from bench.reporting.table import Column, Row, Table
from bench.reporting.wording import BOUND, HYPOTHESES, OUTCOMES, listed, measured_outcomes
from bench.results.study import Study

CONDITION, OPTIMIZER, RULE = (Column(key, key, "text") for key in ("condition", "optimizer", "rule"))
OUTCOME, STEP_SIZE = Column("outcome", "outcome", "text"), Column("lr", "step size", "exact")
RATIO, SPEEDUP = (Column(key, label, "interval") for key, label in OUTCOMES.items())
EVIDENCE = [
    *(Column(key, header, "signed") for key, header in (("statistic", "statistic"), ("low", "from"), ("high", "to"))),
    Column("workloads", "workloads", "count"),
    Column("p", "p"),
]
EDGES = Column("edges", "at an edge", "text")
SIDES = ("baseline", "challenger")


def verdicts(study: Study) -> Table:
    rows = list(_tests(study, {name: name.upper() for name in HYPOTHESES}))
    columns = [Column("hypothesis", "hypothesis", "text"), RULE, OUTCOME, Column("verdict", "verdict", "text")]
    caption = (
        "The verdicts. The statistic, with its 95% interval, is Spearman's correlation for H1 and H3, and for H2 the "
        "slope of log outcome on log prediction once each workload's and each basis's level is removed."
    )
    return Table("verdicts", caption, [*columns, *EVIDENCE, Column("p_holm", "corrected p")], rows)


def against_norm(study: Study) -> Table:
    tests = _tests(study, {f"{name}_against_adagrad_norm": name.upper() for name in ("h1", "h2")})
    columns = [Column("hypothesis", "hypothesis", "text"), RULE, OUTCOME, *EVIDENCE]
    caption = "H1 and H2 with AdaGrad-Norm in SGD's place. It shares AdaGrad's decay, but has one step size."
    return Table("against-adagrad-norm", caption, columns, [row for row in tests if row["p"] is not None])


def winners(study: Study) -> Table:
    rows = [
        {"rule": rule, "outcome": OUTCOMES[outcome], "predicted": {"adagrad": "AdaGrad", "sgd": "SGD"}[guess]} | counts
        for rule, found in study.verdict["rules"].items()
        for outcome, guesses in found["winners"].items()
        for guess, counts in guesses.items()
        if any(sum(counts.values()) for counts in guesses.values())
    ]
    results = [
        Column("adagrad", "AdaGrad won", "count"),
        Column("tie", "tie", "count"),
        Column("sgd", "SGD won", "count"),
    ]
    caption = "Judged conditions, by predicted and measured winner. A tie is an interval that holds 1."
    return Table("winners", caption, [RULE, OUTCOME, Column("predicted", "predicted winner", "text"), *results], rows)


def ranking(study: Study) -> Table:
    table, baseline = study.ranking, study.manifest["baseline"]
    rows, held_out = _records(table), set(table["by"]) - {"speedup"}
    columns = [RULE, Column("rank", "rank", "count"), OPTIMIZER, Column("mean_rank", "mean rank", "places"), SPEEDUP]
    columns += [Column("speedup_gradients", "in gradients", "interval"), RATIO]
    columns += [Column(key, key, "count") for key in ("lost", "defeats", "failed")]
    columns += [Column("seconds_per_step", "seconds per step"), Column("trials", "trials", "count")]
    several = table["rule"].nunique() > 1
    says = {
        "rule": several,
        "mean_rank": held_out,
        "speedup_gradients": any(row["gradients_per_step"] > 1 for row in rows),
        "ratio": "ratio" in measured_outcomes(study.conditions) and bears_on_the_paper(study),
        "failed": any(row["failed"] for row in rows),
    }
    orders = {
        "held_out": "by the mean, over the workloads, of the rank in held-out results",
        "speedup": f"fewest conditions lost or failed first, then the largest speed-up over {baseline}",
    }
    by_rule = [orders[str(by)] + f" ({listed(own.unique())})" * several for by, own in table.groupby("by")["rule"]]
    caption = (
        f"The ranking: {'; or '.join(by_rule)}. Brackets are 95% intervals. An optimizer has a defeat in a condition "
        "where a fresh run diverged or never improved, and has lost it if every one did. Trials are the settings "
        "tried, over all conditions."
    )
    return Table("ranking", caption, columns, rows, [key for key in says if not says[key]])


def budgets(study: Study) -> Table:
    rows = [
        {
            **row,
            "trials_each": " to ".join(dict.fromkeys(str(row[key]) for key in ("trials_least", "trials_most"))),
            "searching_runs": row["tuning_runs"] - row["confirming_runs"],
        }
        for row in _records(headline(study, study.ranking))
    ]
    counts = {"trials": "all trials", "searching_runs": "tuning runs", "confirming_runs": "confirming runs"}
    counts |= {"comparison_runs": "comparison runs", "edges": "choices at an edge"}
    columns = [OPTIMIZER, Column("trials_each", "trials per condition", "text")]
    columns += [Column(key, header, "count") for key, header in counts.items()]
    caption = (
        f"{budget_in_words(study)} A trial is one setting. Its runs on the tuning seeds, the leading trials' runs on "
        "the confirming seeds, and the chosen setting's runs on fresh seeds are counted apart, over all conditions."
    )
    return Table("budgets", caption, [*columns, Column("gradients_per_step", "gradients per step")], rows)


def search_spaces(study: Study) -> Table:
    """A grid has no declared ranges, so its own ends stand for them."""
    spaces: dict[str, dict[str, None]] = {name: {} for name in optimizers(study)}
    for name, arm in (arm for condition in study.manifest["conditions"] for arm in condition["arms"].items()):
        for key, ends in arm.get("ranges", {}).items():
            spaces[name][f"{_short(key)} {ends['low']:g} to {ends['high']:g}{' (log)' * ends['log']}"] = None
    for optimizer, own in study.tuning.groupby("optimizer", sort=False):
        if not (found := spaces[str(optimizer)]):
            rates = [f"lr {own['lr'].min():.3g} to {own['lr'].max():.3g} (grid)"] if own["lr"].notna().any() else []
            found |= dict.fromkeys([*rates, *map(_short, filter(None, own["variant"]))])
    versions = {
        name: "; ".join(filter(None, own.unique())) for name, own in study.results.groupby("optimizer")["packages"]
    }
    rows = [{"optimizer": name, "ranges": "; ".join(spaces[name]), "packages": versions.get(name)} for name in spaces]
    columns = [OPTIMIZER, Column("ranges", "searched", "text"), Column("packages", "package", "text")]
    caption = "What tuning searched, and the version of each optimizer that comes from another package."
    return Table("search-spaces", caption, columns, rows * bool(versions))


def chosen_settings(study: Study) -> Table:
    rows = _records(headline(study, study.results).query("status != 'failed'"))
    columns = [CONDITION, OPTIMIZER, STEP_SIZE, Column("variant", "other settings", "text"), EDGES]
    return Table("chosen-settings", "The settings behind the table of results.", columns, rows)


def failures(study: Study) -> Table:
    found: dict[tuple[str, str], list[str]] = {}
    for arm in study.verdict["failed"]:
        found.setdefault((arm["optimizer"], arm["error"]), []).append(arm["condition"])
    everywhere = len(study.manifest["conditions"])
    rows = [
        {"optimizer": name, "conditions": "all" if len(own) == everywhere > 1 else "; ".join(own), "error": error}
        for (name, error), own in found.items()
    ]
    columns = [OPTIMIZER, Column("conditions", "conditions", "text"), Column("error", "error", "text")]
    return Table("failures", "Optimizers that stopped with an error. Each comes last where it failed.", columns, rows)


def comparisons(stem: str, table: pd.DataFrame, rule: str) -> Iterator[Table]:
    """One for each challenger."""
    pairs = table[table["rule"] == rule].groupby(list(SIDES), sort=False)
    for index, ((baseline, challenger), own) in enumerate(pairs, 1):
        columns = [CONDITION, Column("d", "d", "count"), Column("predicted", "predicted"), RATIO]
        columns += [Column("ratio_l2", "‖∇F‖₂ factor"), Column("ratio_density", "density factor"), SPEEDUP]
        columns += [Column("loss_baseline", f"loss, {baseline}"), Column("loss_challenger", f"loss, {challenger}")]
        caption = (
            f"{challenger} against {baseline}, tuned by the {rule} rule, with 95% intervals. Above 1, {challenger} is "
            "ahead. Final losses are means over the seeds that did not diverge."
        )
        caption += " The ‖∇F‖₁ ratio is the product of its two factors." * ("ratio" in measured_outcomes(own))
        caption += f" {BOUND}" * any(row.get("speedup_bound") for row in _records(own))
        rows = [{**row, "note": _note(row, any(own["judged"]))} for row in _records(own)]
        yield Table(f"{stem}-{rule}" + f"-{index}" * (index > 1), caption, [*columns, Column("note", "", "text")], rows)


def choices(study: Study) -> Table:
    """What each rule chose, and where that led."""
    scores = metrics.scores(["test/loss", "test/accuracy", *measured(study.curves)])
    figures = [Column("loss", "final loss"), Column("grad_l1", "mean ‖∇F‖₁")]
    figures += [Column.of(score, score.column) for score in scores if score.key != "loss"]
    keys = [column.key for column in figures]
    runs = study.outcomes.reindex(columns=[*dict.fromkeys([*study.outcomes, *keys])])
    runs["status"] = runs["status"].where(runs["status"] == "suspect", "")
    groups = runs.groupby(["condition", "optimizer", "rule"], sort=False)
    means = groups[keys].mean().join(groups[["variant", "lr", "status"]].first())
    columns = [CONDITION, OPTIMIZER, RULE, Column("variant", "variant", "text"), STEP_SIZE, *figures]
    caption = "Each rule's choice, with means over the fresh seeds that did not diverge."
    return Table("choices", caption, [*columns, Column("status", "", "text")], _records(means.reset_index()))


def starts(study: Study) -> Table:
    """The main figures of the probes, and every column of a probe that the study turned on."""
    first = study.geometry[study.geometry["step"] == 0].drop(columns="seed").set_index("condition")
    keys = measured(first)
    columns = [Column.of(metric) for metric in metrics.shown(keys) if metric not in metrics.scores(keys)]
    medians = first[[column.key for column in columns]].groupby("condition", sort=False).median()
    caption = "The geometry at the start: medians over the tuning seeds."
    return Table("starts", caption, [CONDITION, *columns], _records(medians.reset_index()))


def diverged(study: Study) -> Table:
    lost = study.outcomes[study.outcomes["status"] == "diverged"]
    rows = [
        {
            **_records(own)[0],
            "seeds": ", ".join(map(str, own["seed"])) if own["folder"].any() else "no stable step size",
        }
        for _, own in lost.groupby(["condition", "optimizer", "rule"], sort=False)
    ]
    columns = [CONDITION, OPTIMIZER, RULE, STEP_SIZE, Column("seeds", "seeds", "text")]
    caption = "Runs that diverged on fresh seeds. Each is a defeat, which counts a factor of 2 beyond the other seeds."
    return Table("diverged", caption, columns, rows)


def edges(study: Study) -> Table:
    """`edge` is the step size's alone."""
    rows = [
        {**row, "edge": next((side for side in ("low", "high") if f"optim.lr {side}" in row["edges"]), "")}
        for row in _records(study.results[study.results["edges"] != ""])
    ]
    columns = [CONDITION, OPTIMIZER, RULE, STEP_SIZE, Column("edge", "edge", "text"), EDGES]
    idle = ["edge", *["rule"] * (study.results["rule"].nunique() < 2)]
    return Table("edges", "Choices at an edge of their range: a better one may lie beyond.", columns, rows, idle)


def remarks(study: Study, kind: str, stem: str, caption: str) -> Table:
    """Each remark once, with the conditions and optimizers that it holds for."""
    found = assumptions(study) if kind == "assumption" else study.remarks[study.remarks["kind"] == kind]

    def scope(names: pd.Series, everyone: pd.Series) -> str:
        return "all" if set(everyone) <= set(names) else "; ".join(names.unique())

    rows = [
        {"text": text, **{key: scope(own[key], study.outcomes[key]) for key in ("optimizer", "condition")}}
        for text, own in found.groupby("text", sort=False)
    ]
    columns = [Column("text", kind, "text"), Column("optimizer", "optimizers", "text")]
    return Table(stem, caption, [*columns, Column("condition", "conditions", "text")], rows)


def unfinished(study: Study) -> Table:
    waiting: dict[str, list[str]] = {}
    for arm in study.verdict["missing"]:
        waiting.setdefault(arm["condition"], []).append(arm["optimizer"])
    rows = [{"condition": name, "optimizers": ", ".join(optimizers)} for name, optimizers in waiting.items()]
    caption = "Unfinished conditions. They enter no table, figure or verdict until all their optimizers are finished."
    return Table("unfinished", caption, [CONDITION, Column("optimizers", "still to run", "text")], rows)


def suspect(study: Study) -> Table:
    caption = (
        "Results that the release which stored them may have computed wrongly. They are shown with their conditions, "
        "but enter no comparison, rank or verdict, and neither does a condition whose baseline is among them. "
        "The study's command trains them again."
    )
    return Table("suspect", caption, [CONDITION, OPTIMIZER, Column("fault", "why", "text")], study.verdict["suspect"])


def _tests(study: Study, names: dict[str, str]) -> Iterator[Row]:
    for key, name in names.items():
        for rule, found in study.verdict["rules"].items():
            for outcome, label in measured_outcomes(study.conditions).items():
                yield {"hypothesis": name, "rule": rule, "outcome": label} | found[key][outcome]


def _note(row: Row, any_judged: bool) -> str:
    flags = {
        "diverged": any(row[f"diverged_{side}"] for side in SIDES),
        "edge": any(row[f"edge_{side}"] for side in SIDES),
        "unjudged": any_judged and not row["judged"],
    }
    return ", ".join(word for word, holds in flags.items() if holds)


def _short(words: str) -> str:
    return words.replace("optim.", "")


def _records(table: pd.DataFrame) -> list[Row]:
    return [*table.to_dict("records")]
