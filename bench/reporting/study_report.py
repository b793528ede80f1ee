"""The report of a study."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from joblib import Parallel, delayed

from bench.machine import cores
from bench.reporting import comparison_charts as charts
from bench.reporting import dial_charts, dial_findings, latex, predictor_scores
from bench.reporting import study_tables as tables
from bench.reporting.answer import answer
from bench.reporting.condition_charts import ConditionPanels, condition_figure, condition_panels, conditions_pdf
from bench.reporting.document import Document, SavedFigure
from bench.reporting.drawing import COLUMN, Panels
from bench.reporting.geometry_charts import measured
from bench.reporting.line_chart import chart_figure, legend_figure
from bench.reporting.optimizer_charts import ConditionCharts, condition_charts
from bench.reporting.paper_figures import MOST_DRAWN, Family, families
from bench.reporting.question import FEW, bears_on_the_paper, has_hypotheses, is_ranked, optimizer_looks, question
from bench.reporting.results_table import results_table
from bench.reporting.style import render, styled
from bench.reporting.table import Row, Table
from bench.reporting.wording import HYPOTHESES, counted, has_geometry, revisions
from bench.results.dials import MARGIN, pair_of
from bench.results.study import LEAST_WORKLOADS, Study

WORTH_A_PROCESS = 12  # conditions
Gallery = list[tuple[Family, list[SavedFigure]]]


@dataclass(frozen=True)
class Section:
    """One condition's part of the page."""

    name: str
    anchor: str
    svg: str
    choices: Table


def write_study_report(study: Study) -> Path:
    """Every file that applies is written. The page shows those that bear on its question, and lists the rest."""
    document, rules, asked = Document(study.folder), study.manifest["protocol"]["rules"], question(study)
    with styled():
        by_rule = {rule: _under(rule, study, document) for rule in rules}
        dials, conditions = _dials(study, document), condition_charts(study)
        predictors = study.predictors if "loss" in rules else study.predictors[:0]
        score_figures = document.figures(predictor_scores.figures(predictors))
        ranking = by_rule[study.verdict["headline"]]["ranking"]
        leading = {
            "paper": dials.get("figures") or by_rule.get("loss", {}).get("predicted"),
            "predictors": score_figures,
        }
        for headline in (leading.get(asked) or ranking)[:1]:
            document.headline(headline)
        gallery = [(family, _drawn(family, document)) for family in families(study, conditions)]
        if results := results_table(study) if is_ranked(study) else None:
            document.results(results)
            document.paper(_floats(study, document, ranking, gallery))
        sections = _sections(study, document, conditions)
        judged = has_hypotheses(study) and any(study.conditions["judged"])
        return document.finish(
            "study.html.j2",
            name=study.manifest["name"],
            facts=_facts(study),
            answer=answer(study),
            question=asked,
            paper=bears_on_the_paper(study),
            headline=study.verdict["headline"],
            results=results,
            gallery=gallery,
            probed=has_geometry(measured(study.geometry)),
            judged=judged and study.verdict["judged"],
            hypotheses=HYPOTHESES,
            least_workloads=LEAST_WORKLOADS,
            manifest=study.manifest,
            revisions=list(revisions(study.verdict)),
            rules=by_rule,
            dials=dials,
            ranked=is_ranked(study),
            most_drawn=MOST_DRAWN,
            noise=document.figures(charts.against_noise(study.control)),
            scores=[*map(document.table, predictor_scores.tables(predictors))],
            score_figures=score_figures,
            synthetic=_synthetic(study, document),
            tables={table.stem: document.table(table) for table in _tables(study, judged)},
            tuning={"trials": len(study.tuning), "diverged": int((study.tuning["diverged"] > 0).sum())},
            sections=sections,
            anchors={section.name: section.anchor for section in sections},
        )


def _under(rule: str, study: Study, document: Document) -> dict[str, list[Any]]:
    """A study with dials shows each apart, since one cloud of points would mix constructed and natural problems."""
    predicted = charts.against_prediction("predicted", study.conditions, rule) if study.dials.empty else ()
    compared = [
        *tables.comparisons("conditions", study.conditions, rule),
        *tables.comparisons("pairs", study.pairs, rule),
    ]
    return {
        "predicted": document.figures(predicted),
        "control": document.figures(charts.against_prediction("control", study.control, rule)),
        "ranking": document.figures(charts.ranking(study, rule) if is_ranked(study) else ()),
        "conditions": [*map(document.table, compared)],
        "control_conditions": [*map(document.table, tables.comparisons("control", study.control, rule))],
    }


def _drawn(family: Family, document: Document) -> list[SavedFigure]:
    return [document.figure(stem, repr(chart), partial(chart_figure, chart)) for stem, chart in family.charts.items()]


def _floats(study: Study, document: Document, ranking: Sequence[SavedFigure], gallery: Gallery) -> list[str]:
    floats = [latex.wide_float(saved.stem, saved.caption, saved.size[0] / 72) for saved in ranking]
    if any(len(figures) > 1 for _, figures in gallery):
        looks = optimizer_looks(study)
        document.save("legend.pdf", repr(looks), lambda: render(legend_figure(looks), "pdf"))
    for family, figures in gallery:
        files = [(saved.stem, saved.size[1] - 72 * (COLUMN[1] + 0.07)) for saved in figures]
        floats += latex.figure_floats(family.stem, family.caption, files, "legend")
    return floats


def _dials(study: Study, document: Document) -> dict[str, Any]:
    if study.dials.empty:
        return {}
    pair = pair_of(study.manifest)
    return {
        "figures": document.figures(dial_charts.figures(study.comparing(*pair), study.dials, pair)),
        "verdicts": document.table(dial_findings.verdict_table(study.dials)),
        "slopes": [*map(document.table, dial_findings.slope_tables(study.dials))],
        "margin": MARGIN,
    }


def _synthetic(study: Study, document: Document) -> list[SavedFigure]:
    if all(condition["config"]["choices"].get("data") != "noise" for condition in study.manifest["conditions"]):
        return []
    from bench.reporting.synthetic import figures  # the paper's bounds bring in torch

    return document.figures(figures(study))


def _tables(study: Study, judged: bool) -> list[Table]:
    makers = [tables.verdicts] * judged + [
        tables.ranking,
        tables.budgets,
        tables.search_spaces,
        tables.chosen_settings,
    ] * is_ranked(study)
    makers += [tables.failures, tables.against_norm, tables.winners, tables.starts]
    return [
        *(make(study) for make in (*makers, tables.diverged, tables.edges, tables.unfinished, tables.suspect)),
        tables.remarks(study, "assumption", "assumptions", "Assumptions of the paper that these runs break."),
        tables.remarks(study, "data", "data", "Notes on the data, and on figures that are estimates."),
    ]


def _sections(study: Study, document: Document, conditions: Mapping[str, ConditionCharts]) -> list[Section]:
    choices, names = document.table(tables.choices(study)), list(conditions)
    drawn = 0 < len(names) <= MOST_DRAWN
    pictures = _pictures(condition_panels(study, conditions), document) if drawn else [""] * len(names)
    by_condition: dict[str, list[Row]] = {name: [] for name in names}
    for row in choices.rows:
        by_condition[row["condition"]].append(row)
    sections = []
    for page, (name, svg) in enumerate(zip(names, pictures, strict=True), 1):
        own = replace(choices, columns=choices.columns[1:], rows=by_condition[name])
        sections.append(Section(name, f"condition-{page}", svg, own))
    return sections


def _pictures(conditions: Sequence[ConditionPanels], document: Document) -> list[str]:
    """Each condition is drawn for the page and for the PDF file. In a large study, a second process does the latter."""
    source = " ".join(condition.fingerprint for condition in conditions)
    apart = len(conditions) >= WORTH_A_PROCESS and cores() > 1
    wanted = [] if document.has("conditions.pdf", source) else [delayed(conditions_pdf)(conditions)]
    pending = Parallel(n_jobs=2 if apart and wanted else 1, return_as="generator")(wanted)
    panels = Panels()
    pictures = [document.picture(each.fingerprint, partial(condition_figure, each, panels)) for each in conditions]
    document.save("conditions.pdf", source, lambda: b"".join(pending))
    return [*pictures]


def _facts(study: Study) -> list[str]:
    conditions, protocol, remarks = study.manifest["conditions"], study.manifest["protocol"], study.remarks
    return [
        counted(len({condition["unit"] for condition in conditions}), "workload"),
        counted(len(conditions), "condition"),
        ", ".join(arms) if len(arms := conditions[0]["arms"]) <= FEW else counted(len(arms), "optimizer"),
        counted(len(protocol["tuning_seeds"]), "tuning seed"),
        *([counted(len(confirming), "confirming seed")] if (confirming := protocol.get("confirming_seeds")) else []),
        counted(len(protocol["comparison_seeds"]), "fresh seed"),
        *remarks.loc[remarks["kind"] == "device", "text"].unique(),
    ]
