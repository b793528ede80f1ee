import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

from bench import report
from bench import study as study_command
from bench.errors import InputError
from bench.report import write_report
from bench.reporting import comparison_charts, study_report
from bench.reporting.answer import answer
from bench.reporting.condition_charts import condition_figure, condition_panels
from bench.reporting.drawing import ARROWS, Panels
from bench.reporting.optimizer_charts import condition_charts
from bench.reporting.style import NOTE, inline_svg, styled
from bench.reporting.terminal import print_study
from bench.results import load_study
from bench.results.files import locked

ADAGRAD = "=</svg>$x$"


def split_by_condition(study):
    return condition_panels(study, condition_charts(study))


def files(folder):
    return {path: path.stat().st_ino for part in ("figures", "tables") for path in (folder / part).iterdir()}


def test_the_page_starts_with_the_answer_and_then_the_prediction(reported, parse):
    page, paragraphs = parse(reported / "report.html"), answer(load_study(reported))
    assert page.ids[:3] == ["answer", "prediction", "figure-predicted-loss"]
    assert [text for text in page.texts if text in paragraphs] == paragraphs


def test_a_study_too_small_for_a_verdict_has_its_file_but_shows_no_hypothesis(reported, parse, capsys):
    print_study(load_study(reported))
    assert "inconclusive" not in [*parse(reported / "report.html").texts, *capsys.readouterr().out.split()]
    assert set(pd.read_csv(reported / "tables/verdicts.csv")["verdict"]) == {"inconclusive"}


def test_every_link_leads_somewhere_and_every_file_is_linked(reported, parse):
    page = parse(reported / "report.html")
    assert len(set(page.ids)) == len(page.ids)
    assert {link[1:] for link in page.links if link.startswith("#")} <= set(page.ids)
    linked = {reported / link for link in page.links if not link.startswith("#")}
    assert linked == {*files(reported), reported / "report.tex"}
    assert len(re.findall(rb"/Type /Page\b", (reported / "figures/conditions.pdf").read_bytes())) == 4


def test_names_stay_text_in_the_page_and_its_tables(reported, parse):
    page = parse(reported / "report.html")
    assert {"<b>& a_b% / plain", "_$x$ [y] / rotated", ADAGRAD} <= set(page.texts)
    assert not {"b", "script"} & {tag for tag, _ in page.tags}
    latex = (reported / "tables/conditions-loss.tex").read_text(encoding="utf-8")
    assert "\n" + r"$<$b$>$\& a\_b\% / plain & 650 &" in latex
    assert "\n" + r"\_\$x\$ {[}y{]} / rotated &" in latex
    assert f"'{ADAGRAD}" in set(pd.read_csv(reported / "tables/ranking.csv")["optimizer"])


def test_the_table_of_conditions_has_the_stored_figures(reported):
    stored = pd.read_csv(reported / "conditions.csv").query("rule == 'gradient' and challenger == 'norm'")
    shown = pd.read_csv(reported / "tables/conditions-gradient-2.csv").drop(columns="note")
    assert {"ratio_low", "ratio_l2", "ratio_density", "speedup", "loss_baseline", "loss_challenger"} <= set(shown)
    pd.testing.assert_frame_equal(shown, stored[shown.columns].reset_index(drop=True))


def test_a_conditions_panels_show_its_own_runs(reported):
    study = load_study(reported)
    condition = split_by_condition(study)[2]
    name, panels = condition.name, {axes.get_title(): axes for axes in condition_figure(condition, Panels()).axes}

    def line(title, label):
        (found,) = (line for line in panels[title].lines if line.get_label() == label)
        return found.get_data()

    rows = study.outcomes.query("condition == @name and optimizer == 'norm' and rule == 'loss'")
    losses = np.array([study.run(folder).metrics["loss"] for folder in rows["folder"]])
    np.testing.assert_allclose(line("Training loss F", "norm")[1], np.median(losses, 0))
    place = list(condition.charts[0].looks).index("norm")
    band = panels["Training loss F"].patches[place].get_xy()[:-1, 1]
    np.testing.assert_allclose(band, [*losses.min(0), *losses.max(0)[::-1]][: len(band)])
    rings = [x for x in panels["Tuning by the loss rule"].lines if x.get_markersize() == 8]
    assert rings[place].get_xdata().tolist() == [rows["lr"].iloc[0]]
    vectors = study.path_runs(name)[0].vectors()
    peak = line("Where L and σ sit: sorted", "L")[1][0]
    assert peak == pytest.approx(vectors.smoothness.max() / vectors.smoothness.mean(), rel=1e-5)
    expected = [part.sum() / vectors.sigma.sum() for part in vectors.by_parameter("sigma").values()]
    np.testing.assert_allclose(line("Where L and σ sit: by layer", "σ")[0], expected, rtol=1e-5)


def test_a_condition_looks_the_same_whatever_was_drawn_before_it(reported):
    first, *_, last = split_by_condition(load_study(reported))
    with styled():
        inline_svg(condition_figure(last, used := Panels()), "p")
        assert inline_svg(condition_figure(first, used), "p") == inline_svg(condition_figure(first, Panels()), "p")


def test_only_the_outcome_that_the_paper_bounds_has_a_line_of_equality(reported):
    ((_, _, figure),) = comparison_charts.against_prediction("predicted", load_study(reported).conditions, "loss")
    dotted = {
        axes.get_ylabel().split(",")[0]: [x.get_linestyle() for x in axes.lines].count(":") for axes in figure.axes
    }
    assert dotted == {"‖∇F‖₁ ratio": 1, "speed-up": 0}


def test_points_are_named_and_no_name_covers_another(reported):
    with styled():
        ((_, _, figure),) = comparison_charts.against_prediction("predicted", load_study(reported).conditions, "loss")
        figure.draw_without_rendering()
    for axes in figure.axes:
        points = {tuple(x.get_xydata()[0]): x.get_gid().removeprefix(NOTE) for x in axes.lines if x.get_gid()}
        assert len(axes.texts) >= 3
        assert all(points[tuple(text.xy)][0] == text.get_text().lstrip("\u200b")[0] for text in axes.texts)
        boxes = [text.get_window_extent() for text in axes.texts]
        assert [box.count_overlaps(boxes) for box in boxes] == [1] * len(boxes)


def test_defeats_are_drawn_at_the_edges_and_listed(copy):
    copy.diverge(0, 0)
    copy.diverge(1, 1, stable=False)
    page, study = copy.report(), load_study(copy.folder)
    ((_, _, figure),) = comparison_charts.against_prediction("predicted", study.conditions, "loss")
    for axes in figure.axes:
        heights = {x.get_gid().removeprefix(NOTE).split(":")[0]: x.get_ydata()[0] for x in axes.lines if x.get_gid()}
        assert len(heights) == 4
        bottom, *_, top = sorted(heights, key=heights.get)
        assert (top, bottom) == ("<b>& a_b% / plain", "<b>& a_b% / rotated")
        ticks = {label.get_text(): y for label, y in zip(axes.get_yticklabels(), axes.get_yticks(), strict=True)}
        assert (ticks["∞"], ticks["0"]) == (heights[top], heights[bottom])
    assert {"0, 1, 2", "no stable step size", "optim.lr low"} <= set(page.texts)
    assert {"table-diverged", "table-edges", "table-assumptions"} <= set(page.ids)
    assert "a run diverged on a fresh seed in 2 conditions" in answer(study)[-1]


def test_a_speed_up_that_is_only_a_bound_is_marked_everywhere(copy, capsys):
    def lose_a_seed(record):
        for choice in record["choices"].values():
            choice["runs"][0]["diverged"] = True

    copy.edit(0, 0, lose_a_seed)
    copy.edit(1, 1, lose_a_seed)
    page, study = copy.report(), load_study(copy.folder)
    rows = study.conditions.query("rule == 'loss' and challenger == @ADAGRAD")
    lower, upper = (f"{sign}{value:#.3g}" for sign, value in zip("≥≤", rows["speedup"], strict=False))
    print_study(study)
    assert {lower, upper} <= set(page.texts) & set(capsys.readouterr().out.split())
    assert rf"$\ge${lower[1:]}" in (copy.folder / "tables/conditions-loss.tex").read_text(encoding="utf-8")
    assert pd.read_csv(copy.folder / "tables/conditions-loss.csv")["speedup_bound"][:2].tolist() == ["lower", "upper"]
    ((_, _, figure),) = comparison_charts.against_prediction("predicted", rows, "loss")
    for side, height in zip(ARROWS, rows["speedup"], strict=False):
        marked = [
            [y for x in a.lines if x.get_marker() is ARROWS[side]["marker"] for y in x.get_ydata()] for a in figure.axes
        ]
        assert marked[0] == []
        assert marked[1] == rows.loc[rows["speedup_bound"] == side, "speedup"].tolist()
        assert height in marked[1]


def test_a_study_without_gradients_shows_the_speed_up_and_its_pairs(tmp_path, parse, capsys):
    content = {
        "workloads": {"net": "model=linear data.subset=48 data.test_subset=16 steps=8 probes.count=2"},
        "optimizers": {name: f"optim={name}" for name in ("sgd", "adagrad", "momentum", "adam")},
        "pairs": {"adam": "momentum"},
        "gradient_rule": False,
        "seeds": {"tune": 1, "confirm": 0, "compare": 2},
        "grid": {"size": 3, "limit": 3},
    }
    (tmp_path / "fast.yaml").write_text(json.dumps(content))
    folder = study_command.main([f"study={tmp_path / 'fast.yaml'}", f"out={tmp_path / 'out'}", "device=cpu"])
    page, study, printed = parse(folder / "report.html"), load_study(folder), capsys.readouterr().out
    shown = [*page.texts, printed]
    assert not [text for text in shown if "‖∇F‖₁ ratio" in text or "gradient rule" in text or "ratio inconcl" in text]
    assert "against momentum:" in printed
    assert pd.read_csv(folder / "tables/pairs-loss.csv")["speedup"].tolist() == pytest.approx([*study.pairs["speedup"]])
    assert any(text.startswith("Against momentum, adam is clearly faster in") for text in page.texts)
    assert study.verdict["rules"]["loss"]["winners"]["ratio"]["adagrad"]["tie"] == 0
    assert study.verdict["rules"]["loss"]["winners"]["ratio"]["sgd"]["tie"] == 0


def test_a_large_study_has_no_panels_for_each_condition(copy, monkeypatch):
    monkeypatch.setattr(study_report, "MOST_DRAWN", 3)
    page = copy.report()
    assert "condition-4" in page.ids
    assert "Tuning by the loss rule" not in page.texts
    assert "figures/conditions.pdf" not in page.links
    assert not (copy.folder / "figures/conditions.pdf").exists()


def test_an_unfinished_study_says_so_while_it_holds_its_lock(copy):
    copy.arm(3, 2).unlink()
    with locked(copy.folder):
        page = copy.report()
    assert any(text.startswith("So far, with 3 of 4 conditions finished") for text in page.texts)
    assert pd.read_csv(copy.folder / "tables/unfinished.csv").to_numpy().tolist() == [["_$x$ [y] / rotated", "norm"]]
    assert "condition-3" in page.ids
    assert "condition-4" not in page.ids


def test_with_nothing_finished_old_figures_go_and_the_users_own_stay(copy):
    for condition in range(4):
        copy.arm(condition, 0).unlink()
    (copy.folder / "figures/mine.pdf").write_text("mine")
    assert "There is no answer yet: 0 of 4 conditions finished." in copy.report().texts
    assert {path.name for path in files(copy.folder)} == {"mine.pdf", "unfinished.csv", "unfinished.tex"}


def test_a_users_own_optimizer_leads_with_the_ranking(copy):
    for condition in copy.manifest["conditions"]:
        condition["arms"][ADAGRAD]["method"] = None
    page, study = copy.report(), load_study(copy.folder)
    assert page.ids[:3] == ["answer", "ranking", "table-results"]
    assert "verdicts" not in page.ids
    assert answer(study)[0].startswith(f"{study.ranking['optimizer'][0]} ranks first of 3")


def test_a_synthetic_study_has_its_own_figures(tmp_path, parse):
    words = [
        "only=[control]",
        "steps=8",
        "probes.count=2",
        "seeds.tune=1",
        "seeds.compare=2",
        "grid.size=3",
        "grid.limit=3",
    ]
    page = parse(write_report(study_command.main(["study=synthetic", *words, "device=cpu", f"out={tmp_path}"])))
    assert "figure-synthetic-dimension" in page.ids
    assert "dimension d" in page.texts
    assert (tmp_path / "figures/synthetic-dimension.pdf").read_bytes().startswith(b"%PDF")


def test_a_figure_is_painted_again_only_if_its_data_or_its_file_changed(copy):
    for condition in copy.manifest["conditions"]:
        condition["name"] = condition["name"].replace("plain", "unchanged")  # on conditions.pdf and in pointers' notes
    (copy.folder / "figures/ranking-loss.pdf").write_text("cut short")
    before = files(copy.folder)
    copy.report()
    painted = {path.name for path, inode in files(copy.folder).items() if inode != before.get(path)}
    assert {"conditions.pdf", "ranking-loss.pdf"} <= painted
    assert "ranking-gradient.pdf" not in painted


def test_a_second_process_draws_the_same_pdf_and_a_stored_picture_brings_no_markup(reported, copy, monkeypatch):
    monkeypatch.setattr(study_report, "WORTH_A_PROCESS", 1)
    monkeypatch.setattr(study_report, "cores", lambda: 2)
    (copy.folder / "figures/conditions.pdf").unlink()
    contents = json.loads((copy.folder / ".report.json").read_bytes())
    contents["pictures"][next(iter(contents["pictures"]))] = "<svg><b>bold</b></svg>"
    (copy.folder / ".report.json").write_text(json.dumps(contents))
    copy.report()
    for name in ("report.html", "figures/conditions.pdf"):
        assert (copy.folder / name).read_bytes() == (reported / name).read_bytes()


def test_reports_at_once_give_the_same_page(reported, copy):
    with ThreadPoolExecutor(3) as pool:
        (page,) = set(pool.map(write_report, [copy.folder] * 3))
    assert page.read_bytes() == (reported / "report.html").read_bytes()


def test_the_command_needs_no_torch(copy):
    script = "import sys; sys.modules['pytorch_lightning'] = None; from bench import report; "
    script += "report.main(sys.argv[1:]); assert 'torch' not in sys.modules"
    done = subprocess.run([sys.executable, "-c", script, f"out={copy.folder}"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert str(copy.folder / "report.html") in done.stdout


@pytest.mark.parametrize(
    ("word", "message"),
    [("logger=none", "out=runs/quick"), ("out={}/absent", "not a folder"), ("out={}", "no run"), ("ou=x", "mean out")],
)
def test_bad_input_is_refused_and_writes_nothing(tmp_path, word, message):
    with pytest.raises(InputError, match=message):
        report.main([word.format(tmp_path)])
    assert not list(tmp_path.iterdir())


def test_a_studys_runs_are_not_mistaken_for_a_multirun(reported):
    with pytest.raises(InputError, match=re.escape(f"out={reported}")):
        write_report(reported.parent)
