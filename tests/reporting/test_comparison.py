"""The report of a study that asks which optimizer is best."""

import math
import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from bench.report import write_report
from bench.reporting import study_report
from bench.reporting.answer import answer
from bench.reporting.line_chart import chart_figure
from bench.reporting.optimizer_charts import condition_charts, performance_profile, sweeps
from bench.reporting.paper_figures import families
from bench.reporting.question import optimizer_looks
from bench.reporting.style import NOTE, styled
from bench.reporting.terminal import print_study
from bench.results import load_study
from tests.made_up import OPTIMIZERS, STEPS, made_up_study

ONE = {"optimizers": ["sgd", "adam", "sam"], "workloads": {"net": "image"}}


def charts(folder, **options):
    study = made_up_study(folder, **ONE | options)
    return study, next(iter(condition_charts(study).values()))


def line_of(chart, optimizer, role=""):
    (found,) = (line for line in chart.lines if (line.optimizer, line.role) == (optimizer, role))
    return found


def run(*words, cwd):
    if not shutil.which(words[0]):
        pytest.skip(f"there is no {words[0]} on PATH")
    done = subprocess.run(words, cwd=cwd, input=b"", capture_output=True)
    assert done.returncode == 0, done.stdout.decode(errors="replace")[-1000:]
    return done.stdout.decode(errors="replace")


def test_the_page_opens_with_the_ranking_and_leaves_the_paper_out(twelve, parse, capsys):
    page, study = parse(twelve / "report.html"), load_study(twelve)
    print_study(study)
    assert page.ids[:4] == ["answer", "ranking", "table-results", "figure-ranking-validation"]
    assert {"table-failures", "table-budgets", "table-search-spaces", "table-chosen-settings"} <= set(page.ids)
    assert "pytorch_optimizer 3.8.0" in page.texts
    assert len(set(page.ids)) == len(page.ids)
    assert all((twelve / link).exists() for link in page.links if not link.startswith("#"))
    printed = capsys.readouterr().out
    assert printed.strip().startswith(f"{study.ranking['optimizer'][0]} ranks first of 12 optimizers on held-out data")
    for text in ("\n".join(page.texts), printed):
        assert "RuntimeError: muon needs a matrix & got <50%> of $one_" in text
        assert not re.findall("inconclusive|H1|[Pp]redict[^s]|Momentum is|assumption|geometry|‖∇F‖", text)


def test_a_study_that_can_judge_the_paper_does_so_after_its_ranking_and_blames_no_momentum(tmp_path, parse):
    study = made_up_study(
        tmp_path, optimizers=OPTIMIZERS[:3], workloads={"net": "image"}, rules=["loss"], checkpoints=1, trials=1
    )
    assert "Momentum is" in " ".join(study.remarks["text"])
    page = parse(study_report.write_study_report(replace(study, verdict=study.verdict | {"judged": True})))
    assert page.ids.index("table-results") < page.ids.index("table-verdicts")
    assert "Broken assumptions" in page.texts
    assert "Momentum is" not in " ".join(page.texts)


def test_runs_are_counted_apart(twelve):
    row = pd.read_csv(twelve / "tables/budgets.csv", index_col="optimizer").loc["adam"]
    counts = ["trials_each", "trials", "searching_runs", "confirming_runs", "comparison_runs"]
    assert row[counts].tolist() == [16, 3 * 16, 3 * 16, 3 * 3, 3 * 5]


def test_the_table_and_the_figures_compile_into_a_paper_in_another_folder(twelve, tmp_path):
    shutil.copytree(twelve, tmp_path / "runs/my_study")
    opening = r"\documentclass[twocolumn]{article}\usepackage{booktabs,graphicx}\begin{document}"
    (tmp_path / "paper.tex").write_text(opening + r"Before. \input{runs/my_study/report} After.\end{document}")
    assert not re.search("Overfull|too large", run("pdflatex", "-halt-on-error", "paper.tex", cwd=tmp_path))
    text = " ".join(run("pdftotext", "paper.pdf", "-", cwd=tmp_path).split())
    assert all(words in text for words in ("After.", "Table 1: Results at", "Figure 7:", "schedule_free"))
    run("pdflatex", "-halt-on-error", "-draftmode", "report.tex", cwd=tmp_path / "runs/my_study")
    for stem in ("training-curves-pydoc_gpt", "sweep-batch_size-digits_mlp", "performance-profile"):
        fonts = run("pdffonts", f"figures/{stem}.pdf", cwd=twelve).splitlines()[2:]
        assert {tuple(font.split()[1:5]) for font in fonts} == {("CID", "TrueType", "Identity-H", "yes")}
        assert "Page size: 234 x" in " ".join(run("pdfinfo", f"figures/{stem}.pdf", cwd=twelve).split())


def test_nothing_in_a_figure_overlaps_and_each_optimizer_keeps_its_look(twelve):
    study = load_study(twelve)
    looks = optimizer_looks(study)
    for family in families(study, condition_charts(study)):
        with styled():
            figure = chart_figure(next(iter(family.charts.values())))
            figure.draw_without_rendering()
        (axes,), (legend,) = figure.axes, figure.legends
        boxes = [part.get_window_extent() for part in (axes, legend, axes.title, axes.xaxis.label, axes.yaxis.label)]
        assert all(figure.bbox.contains(*box.min) and figure.bbox.contains(*box.max) for box in boxes)
        assert [box.count_overlaps(boxes) for box in boxes] == [1] * len(boxes)
        drawn = {x.get_label(): (x.get_color(), x.get_marker()) for x in axes.lines if x.get_label() in looks}
        assert drawn == {name: (look["color"], look["marker"]) for name, look in looks.items()}


def test_an_added_optimizer_changes_no_others_look(twelve, tmp_path):
    more = made_up_study(tmp_path, optimizers=[*OPTIMIZERS, "mine"], workloads={"net": "image"}, checkpoints=1)
    assert optimizer_looks(load_study(twelve)).items() < optimizer_looks(more).items()


@pytest.mark.parametrize(
    ("cost", "label", "scale"), [(1, "step", "count"), (2, "gradient", "count"), (20, "grad", "log")]
)
def test_curves_are_against_gradient_evaluations_where_those_differ(tmp_path, cost, label, scale):
    study, condition = charts(tmp_path, gradients={"sam": cost})
    chart = condition.over_training("test/accuracy")
    assert (chart.x.label[: len(label)], chart.x.scale) == (label, scale)
    assert (line_of(chart, "sgd").x[-1], line_of(chart, "sam").x[-1]) == (STEPS, cost * STEPS)
    finals, line = study.outcomes.query("optimizer == 'sam'")["test_accuracy"], line_of(chart, "sam")
    assert (line.low[-1], line.y[-1], line.high[-1]) == (finals.min(), finals.median(), finals.max())


def test_a_run_that_blows_up_leaves_the_frame_and_is_marked_on_it(tmp_path):
    def blow_up(condition, optimizer, record):
        for rows in (run["rows"] for run in record["choices"]["validation"]["runs"] if optimizer == "sam"):
            for row in rows:
                row["loss"] *= 1.5 ** row["step"]

    study, condition = charts(tmp_path, edit=blow_up, diverged=["adam"])
    (axes,) = chart_figure(condition.over_training("loss")).axes
    (low, high), finals = axes.get_ylim(), study.outcomes.query("optimizer != 'sam'")["loss"]
    assert low < finals.min() < finals.max() < high < 3
    marks = {x.get_gid().removeprefix(NOTE)[:4]: x.get_ydata().tolist() for x in axes.lines if not x.get_clip_on()}
    assert marks == {"sam:": [high], "adam": [high]}


def test_the_sensitivity_of_a_search_over_several_keys_follows_the_best_trials(tmp_path):
    def vary(condition, optimizer, record):
        """Two trials at nearly each step size, of which the second is worse."""
        worse = {"variant": "optim.weight_decay=0.5", "first_score": 0.05, "diverged": 0}
        record["trials"] += [trial | worse | {"lr": trial["lr"] * 1.0001} for trial in record["trials"]]

    study, condition = charts(tmp_path, edit=vary)
    chart, trials = condition.sensitivity("validation"), study.tuning.query("optimizer == 'adam'")
    line, others, lost = (line_of(chart, "adam", role) for role in ("", "other trials", "diverged"))
    assert sorted([*line.x, *others.x, *lost.x]) == sorted(trials["lr"])
    assert line.x == sorted(line.x)
    assert (max(line.y), chart.y.label) == (trials["first_score"].max(), "validation accuracy")
    assert 0.05 not in line.y[:-1]
    assert line_of(chart, "adam", "chosen").x == study.results.query("optimizer == 'adam'")["lr"].tolist()
    assert line_of(condition.expected_best(), "adam").y[-1] == pytest.approx(max(line.y))


def test_the_profile_counts_the_conditions_within_each_factor(twelve):
    study = load_study(twelve)
    study.performance.loc[study.performance["optimizer"] == "adam", "factor"] = [3, math.inf, 1]
    line = line_of(performance_profile(study), "adam")
    heights = [line.y[np.searchsorted(line.x, factor, "right") - 1] for factor in (1, 2.9, 3, line.x[-1])]
    assert heights == pytest.approx([1 / 3, 1 / 3, 2 / 3, 2 / 3])


def test_each_swept_key_has_a_chart_for_each_value_of_the_others(tmp_path):
    swept = {"net": {"batch_size": [256, 16, 64], "model.activation": ["relu", "tanh"]}}
    study = made_up_study(tmp_path, **ONE, sweeps=swept, checkpoints=1)
    found = {(key, chart.title): chart for key, chart in sweeps(condition_charts(study))}
    assert len(found) == 2 + 3
    line = line_of(found["batch_size", "net model.activation=tanh"], "adam")
    means = study.outcomes.query("optimizer == 'adam'").groupby("workload")["test_accuracy"].mean()
    assert list(line.x) == [16, 64, 256]
    assert line.y == pytest.approx([means[f"net batch_size={size} model.activation=tanh"] for size in (16, 64, 256)])
    assert list(found["model.activation", "net batch_size=64"].x.ticks.values()) == ["relu", "tanh"]


def test_names_that_differ_only_in_case_or_script_get_files_of_their_own(tmp_path):
    workloads = dict.fromkeys(["Net", "net", "中", "文"], "image")
    study = made_up_study(tmp_path, **ONE | {"workloads": workloads}, test_curves=False, checkpoints=3)
    found = {family.stem: family.charts for family in families(study, condition_charts(study))}
    assert len({stem.lower() for stem in found["training-curves"]}) == 4
    assert "test-curves" not in found


@pytest.mark.parametrize("failed", [["sgd"], ["sgd", "adam"], ["sgd", "adam", "sam"]])
@pytest.mark.parametrize("rule", ["loss", "validation"])
def test_the_report_is_written_whoever_fails(tmp_path, parse, capsys, failed, rule):
    study = made_up_study(tmp_path, **ONE, failed=failed, rules=[rule], checkpoints=1, trials=1)
    page = parse(write_report(tmp_path))
    print_study(study)
    error = "RuntimeError: sgd needs a matrix & got <50%> of $one_"
    assert error in page.texts
    assert error in capsys.readouterr().out
    assert ("ranks first" in answer(study)[0]) == (len(failed) < 3)


def test_a_users_own_report_tex_is_left_alone(tmp_path):
    made_up_study(tmp_path, **ONE, checkpoints=1, trials=1)
    (tmp_path / "report.tex").write_text("mine")
    with pytest.warns(UserWarning, match="not written by this program"):
        write_report(tmp_path)
    assert (tmp_path / "report.tex").read_text() == "mine"
