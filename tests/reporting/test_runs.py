import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from bench import report, train
from bench.reporting.run_figure import run_charts
from bench.reporting.runs_report import differences
from bench.results import load_run

SMALL = ["model=linear", "data.subset=48", "data.test_subset=16", "steps=4", "probes.count=2", "device=cpu"]
MEASURED = ["Loss", "Accuracy"]
WHERE = ["Where L and σ sit: sorted", "Where L and σ sit: by layer"]
ALL = [*MEASURED, "Gradient and noise", "Curvature", "Densities", "Predictors", *WHERE]


@pytest.fixture(scope="module")
def multirun(tmp_path_factory):
    folder = tmp_path_factory.mktemp("multirun")
    words = ["optim=sgd", "optim.lr=0.01,0.1,1e30", "seed=0,1,2", "probes=light", f"out={folder}"]
    return folder, [load_run(path) for path in train.main(["-m", *SMALL, *words])]


@pytest.mark.parametrize(
    ("words", "titles"),
    [
        ([], ALL),
        (["steps=0"], ALL),
        (["probes=off"], MEASURED),
        (["probes=light"], [*MEASURED, "Gradient and noise", "Densities", *WHERE]),
        (["probes.save=none"], [title for title in ALL if title != WHERE[0]]),
        (["optim=sgd", "optim.lr=1e38"], ALL),
    ],
)
def test_a_runs_figure_shows_what_was_measured(tmp_path, words, titles):
    (folder,) = train.main([*SMALL, *words, f"out={tmp_path}"])
    run = load_run(folder)
    charts = run_charts(run)
    assert [chart.title for chart in charts] == titles
    np.testing.assert_array_equal(charts[0].series[0].y, run.metrics["loss"].dropna())
    assert ("diverged" in charts[0].legend) == ("optim.lr=1e38" in words)
    pixels = np.array(Image.open(folder / "run.png").convert("RGB"))
    assert (pixels == [0x00, 0x72, 0xB2]).all(-1).any()  # the training loss's colour


def test_a_multirun_is_grouped_over_seeds(multirun, parse):
    folder, runs = multirun
    page = parse(report.main([f"out={folder}"]))
    each, settings = (pd.read_csv(folder / f"tables/{name}.csv") for name in ("runs", "settings"))
    assert [key for key in each if key.startswith("config/")] == ["config/optim.lr", "config/seed"]
    assert sorted(each["folder"]) == sorted(run.folder.name for run in runs)
    medians = settings.set_index("setting")["loss"]
    assert medians["optim.lr=0.1"] == pytest.approx(np.median([run.metrics["loss"].iloc[-1] for run in runs[3:6]]))
    assert settings.set_index("setting")["diverged"].to_dict() == dict(zip(medians.index, [0, 0, 3], strict=True))
    assert "9 runs: 6 finished, 3 diverged." in page.texts
    assert page.texts.count("optim.lr=1e+30") == 2  # in the legend too, though it has no curve


def test_unfinished_copied_and_foreign_runs_are_kept_apart(multirun, tmp_path, parse):
    for name in ("<b>&", "twin", "foreign"):
        shutil.copytree(multirun[1][0].folder, tmp_path / "deep" / name)
    (tmp_path / "deep/twin/summary.json").unlink()
    (tmp_path / "deep/foreign/config.yaml").write_text("probes: [GradientNoise]")
    page = parse(report.main([f"out={tmp_path}"]))
    assert "3 runs: 2 finished, 1 unfinished." in page.texts
    assert "deep/<b>&" in page.texts
    assert len(pd.read_csv(tmp_path / "tables/settings.csv")) == 3


def test_keys_that_follow_from_a_choice_are_no_difference():
    sgd = {"choices": {"optim": "sgd"}, "optim": {"_target_": "SGD", "lr": 0.1}, "steps": 5}
    adam = {"choices": {"optim": "adam"}, "optim": {"_target_": "Adam", "lr": 0.2, "betas": [0.9, 0.9]}, "steps": 5}
    other = adam | {"optim": adam["optim"] | {"betas": [0, 0]}}
    assert differences([sgd, adam, other]) == [
        {"optim": "sgd", "optim.lr": "0.1"},
        {"optim": "adam", "optim.lr": "0.2", "optim.betas": "[0.9, 0.9]"},
        {"optim": "adam", "optim.lr": "0.2", "optim.betas": "[0, 0]"},
    ]
