"""The report of a study."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from bench.reporting import comparison_charts as charts
from bench.reporting import study_tables as tables
from bench.reporting.answer import answer, asks_about_the_paper, methods
from bench.reporting.chart import Plate
from bench.reporting.condition_charts import condition_charts
from bench.reporting.document import Document, Drawn
from bench.reporting.sheet import book
from bench.reporting.style import styled
from bench.reporting.table import Table
from bench.reporting.wording import HYPOTHESES, counted
from bench.results.study import LEAST_WORKLOADS, Study


@dataclass(frozen=True)
class Section:
    """One condition's part of the page."""

    name: str
    panels: Drawn
    choices: Table


def write_study_report(study: Study) -> Path:
    document, rules = Document(study.folder), study.manifest["protocol"]["rules"]
    with styled():
        by_rule = {rule: _under(rule, study, document) for rule in sorted(rules, key=lambda rule: rule != "loss")}
        paper_first = asks_about_the_paper(study) and bool(by_rule["loss"]["predicted"])
        for headline in by_rule["loss"]["predicted" if paper_first else "ranking"][:1]:
            document.headline(headline)
        sections = _sections(study, document)
        judged = {"sgd", "adagrad"} <= methods(study) and any(study.conditions["judged"])
        return document.finish(
            "study.html.j2",
            name=study.manifest["name"],
            facts=_facts(study),
            answer=answer(study),
            paper_first=paper_first,
            judged=judged,
            hypotheses=HYPOTHESES,
            least_workloads=LEAST_WORKLOADS,
            manifest=study.manifest,
            rules=by_rule,
            noise=[document.plate(plate) for plate in charts.against_noise(study.control)],
            synthetic=_synthetic(study, document),
            tables={table.stem: document.table(table) for table in _tables(study, judged)},
            tuning={"trials": len(study.tuning), "diverged": int((study.tuning["diverged"] > 0).sum())},
            sections=sections,
            anchors={section.name: section.panels.plate.stem for section in sections},
        )


def _under(rule: str, study: Study, document: Document) -> dict[str, list[Any]]:
    return {
        "predicted": [*map(document.plate, charts.against_prediction("predicted", study.conditions, rule))],
        "control": [*map(document.plate, charts.against_prediction("control", study.control, rule))],
        "ranking": [*map(document.plate, charts.ranking(study, rule))],
        "conditions": [*map(document.table, tables.comparisons("conditions", study.conditions, rule))],
        "control_conditions": [*map(document.table, tables.comparisons("control", study.control, rule))],
    }


def _synthetic(study: Study, document: Document) -> list[dict[str, str]]:
    if all(condition["config"]["choices"]["data"] != "noise" for condition in study.manifest["conditions"]):
        return []
    from bench.reporting.synthetic import figures  # the paper's bounds bring in torch

    return [document.image(*figure) for figure in figures(study)]


def _tables(study: Study, judged: bool) -> list[Table]:
    makers = [tables.verdicts] * judged + [tables.ranking, tables.against_norm, tables.winners, tables.predictors]
    return [
        *(make(study) for make in (*makers, tables.diverged, tables.edges, tables.unfinished)),
        tables.remarks(study, "assumption", "assumptions", "Assumptions of the paper that these runs break."),
        tables.remarks(study, "data", "data", "Notes on the data, and on figures that are estimates."),
    ]


def _sections(study: Study, document: Document) -> list[Section]:
    choices, sections = document.table(tables.choices(study)), []
    for page, (name, panels) in enumerate(condition_charts(study), 1):
        own = replace(choices, columns=choices.columns[1:], rows=[r for r in choices.rows if r["condition"] == name])
        drawn = Drawn.of(Plate(f"condition-{page}", name, panels, shared=False))
        sections.append(Section(name, drawn, own))
    if sections:
        pages = [section.panels for section in sections]
        document.paint("conditions.pdf", pages, lambda: book(page.figure(page.plate.caption) for page in pages))
    return sections


def _facts(study: Study) -> list[str]:
    conditions, protocol, remarks = study.manifest["conditions"], study.manifest["protocol"], study.remarks
    return [
        counted(len({condition["unit"] for condition in conditions}), "workload"),
        counted(len(conditions), "condition"),
        ", ".join(conditions[0]["arms"]),
        counted(len(protocol["tuning_seeds"]), "tuning seed"),
        counted(len(protocol["comparison_seeds"]), "fresh seed"),
        *remarks.loc[remarks["kind"] == "device", "text"].unique(),
    ]
