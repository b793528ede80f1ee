"""A column that nothing under bench/ names reaches every view, and a new predictor needs no training."""

import math
import subprocess
import sys

import pandas as pd
import pytest
import yaml

from bench import metrics, report
from bench.reporting import terminal
from bench.reporting.run_figure import run_figure
from bench.results import load_run, load_study
from bench.results.run_folder import RunFolder


def test_importing_the_metrics_and_the_terminal_is_quick():
    script = "import sys, bench.metrics, bench.reporting.terminal; assert not {'torch', 'pandas'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_formulas_give_the_predictors_that_the_first_release_stored(stored_run):
    stored = load_run(stored_run).metrics
    measured = stored.drop(columns=[key for key in stored if key.startswith("predict/") and key != "predict/c2"])
    found = pd.DataFrame(metrics.rows_with_predictors(measured.to_dict("records"), d=350, steps=20))
    pd.testing.assert_frame_equal(found, stored, check_like=True)


@pytest.mark.parametrize(("density", "expected"), [(0.04, 5), (0.0, math.nan), (-1.0, math.nan), (None, math.nan)])
def test_a_predictor_needs_its_own_columns_alone_and_is_nan_where_undefined(density, expected):
    found = metrics.with_predictors({"grad/phi_rms": density}, d=9, steps=9, first_loss=1)
    assert (list(found), found["predict/rms"]) == (
        ["grad/phi_rms", "predict/rms"],
        pytest.approx(expected, nan_ok=True),
    )


def test_a_new_predictor_is_one_entry_and_shows_in_stored_results(stored_study, stored_run, monkeypatch, parse):
    def mine(row):
        return row["d"] * row["noise/phi"] * row["steps"] / 20

    new = metrics.Metric("predict/mine", "my own", panel=metrics.PREDICTORS, formula=mine)
    monkeypatch.setattr(metrics, "METRICS", [*metrics.METRICS, new])
    (condition,) = stored_study.manifest["conditions"]
    stored_study.manifest["conditions"] = [
        condition | {"name": f"w{n}", "unit": f"w{n}", "config": condition["config"] | {"steps": 20 * n}}
        for n in (1, 2, 3)
    ]
    page, study = stored_study.report(), load_study(stored_study.folder)
    assert study.conditions["mine"].tolist() == pytest.approx([70 * 0.332286 * n for n in (1, 1, 2, 2, 3, 3)], rel=1e-5)
    assert "mine" in set(study.predictors["predictor"])
    assert page.texts.count("my own") == 3 + 1  # each condition's panel, and the values; too few workloads for ranks
    assert "23.3" in page.texts
    assert {"my own", f"{350 * 0.621336:.0f}"} <= set(parse(report.main([f"out={stored_run}"])).texts)


def as_a_problem(config):
    """Regression at full batch, with no model or data of ours."""
    config["choices"] = {"problem": "custom"} | {k: v for k, v in config["choices"].items() if k in ("optim", "basis")}
    config |= {"problem": {"_target_": "mine.build"}, "batch_size": "full"}
    del config["model"], config["data"]


def with_own_columns(row, probed):
    """A negative loss, a score in place of the accuracy, and a probe's column."""
    own = {"loss": row["loss"] - 5, "test/mae": 7 + row["step"], **({"mine/along": -2 - row["step"]} if probed else {})}
    return {key: value for key, value in row.items() if key != "test/accuracy"} | own


def test_a_problems_score_and_a_users_probe_reach_the_views_of_a_run(stored_run, parse, capsys):
    folder, config = RunFolder(stored_run), load_run(stored_run).config
    rows, layers, summary = folder.rows(), folder.layers(), folder.summary()
    as_a_problem(config)
    (stored_run / "config.yaml").write_text(yaml.safe_dump(config))
    folder.write_tables(rows := [with_own_columns(row, probed=True) for row in rows], layers)
    folder.write_summary(summary | {"metrics": rows[-1]})

    figure = run_figure(load_run(stored_run))
    panels = {axes.get_title(): axes for axes in figure.axes}
    assert "Accuracy" not in panels
    assert [panels[name].lines[0].get_ydata().tolist() for name in ("mae", "mine")] == [[7, 17, 27], [-2, -12, -22]]
    assert [panels[name].get_yscale() for name in ("Loss", "mae", "mine")] == ["linear", "log", "linear"]
    assert figure.texts[0].get_text() == "mine.build, adagrad"

    page = parse(report.main([f"out={stored_run}"]))
    assert [page.texts.count(key) for key in ("test/mae", "mine/along", "test accuracy")] == [3, 3, 0]
    assert pd.read_csv(stored_run / "tables/runs.csv").loc[0, ["test/mae", "mine/along"]].tolist() == [27, -22]

    terminal.print_run(folder)
    terminal.print_runs({"run": folder})
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert not [line for line in lines if line[:2] == ["predicted", "ratio"]]  # it takes the least loss to be 0
    assert ["test/mae", "7", "27"] in lines
    assert ["mine/along", "-2", "-22"] in lines
    assert any(line[-2:] == ["27", "-22"] for line in lines)


def test_a_problems_score_and_a_users_probe_reach_a_studys_tables_and_report(stored_study):
    def change(record):
        for holder in (*record["choices"].values(), *([record["path"]] if "path" in record else [])):
            for run in holder["runs"]:
                run["rows"] = [with_own_columns(row, probed="d" in holder) for row in run["rows"]]

    config = stored_study.manifest["conditions"][0]["config"]
    as_a_problem(config)
    for optimizer in range(2):
        stored_study.edit(0, optimizer, change)
    page, study, last = stored_study.report(), load_study(stored_study.folder), 7 + config["steps"]
    choices, starts = (pd.read_csv(study.folder / f"tables/{name}.csv") for name in ("choices", "starts"))
    assert {*study.outcomes["test_mae"], *study.conditions["test_mae_challenger"], *choices["test_mae"]} == {last}
    assert starts["mine/along"].tolist() == [-2]
    assert {"test/mae", "mine/along", "mine along sgd's path"} <= set(page.texts)
    assert "test accuracy" not in page.texts
    assert study.conditions["speedup"].between(1, 100).all()
    assert study.conditions["predicted"].isna().all()
