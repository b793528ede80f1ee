import json
import os
import shlex
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

import bench.report
import bench.study
import bench.train
from bench.config.settings import Logger
from bench.errors import InputError
from bench.reporting.answer import answer
from bench.reporting.results_table import results_table
from bench.reporting.wandb.privacy import private_config, private_study, private_text
from bench.reporting.wandb.process import send
from bench.results import load_study
from tests.made_up import made_up_study

LOGGER = Logger(None, "adagrad-bench")


def nodes(tree):
    if isinstance(tree, dict):
        yield tree
    for child in tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list) else ():
        yield from nodes(child)


def spec_of(server):
    (report,) = server.reports.values()
    return json.loads(report["spec"])


def check_panels(spec, runs):
    """Every run, metric, table and column that a panel names is on the server. Returns what the panels show."""
    shown = []
    for grid in (node["metadata"] for node in nodes(spec) if node.get("type") == "panel-grid"):
        filters = [node for node in nodes(grid["runSets"]) if node.get("op") == "IN"]
        assert [node["key"] for node in filters] == [{"section": "run", "name": "name"}] * len(grid["runSets"])
        chosen = [runs[key] for node in filters for key in node["value"]]
        for key in (key for each in grid["runSets"] for key in each["grouping"]):
            name = key["name"].removesuffix(".value")
            assert all(run.config[name] if key["section"] == "config" else run.about[f"{name}Name"] for run in chosen)
        for panel in grid["panelBankSectionConfig"]["panels"]:
            config = panel["config"]
            if panel["viewType"] == "Run History Line Plot":
                (name,) = config["metrics"]
                assert config["limit"] >= len(chosen)
                assert all(any(name in row and config["xAxis"] in row for row in run.history) for run in chosen)
            elif panel["viewType"] == "Media Browser":
                (name,) = config["mediaKeys"]
                assert chosen[0].files[chosen[0].history[-1][name]["path"]].startswith(b"\x89PNG")
            elif panel["viewType"] == "Vega2":
                (name,) = [node["value"] for node in nodes(config) if node.get("name") == "tableKey"]
                assert set(config["fieldSettings"].values()) <= set(chosen[0].table(name)[0])
            else:
                name = config["panel2Config"]["exp"]["fromOp"]["inputs"]["key"]["val"]
                assert chosen[0].table(name)
            shown.append(name)
    return shown


def comparison_runs(runs):
    return {key: run for key, run in runs.items() if run.about["jobType"] != "overview"}


def check_study(folder, runs):
    """Each comparison run is there once, with its rows. Returns the overview run."""
    study = load_study(folder)
    (overview,) = [run for run in runs.values() if run.about["jobType"] == "overview"]
    assert len(runs) == study.outcomes["folder"].nunique() + 1
    for sent, row in zip(overview.table("outcomes"), study.outcomes.to_dict("records"), strict=True):
        run, metrics = runs[sent["wandb_run"]], study.run(row["folder"]).metrics
        assert [(r["step"], r["loss"]) for r in run.history] == list(zip(metrics["step"], metrics["loss"], strict=True))
        assert (run.config["seed"], run.config["optimizer"], run.exit_code) == (row["seed"], row["optimizer"], 0)
        assert run.about["groupName"] == f"tiny: {sent['condition']}"
    assert [row["loss"] for row in overview.table("tuning")] == list(study.tuning["loss"])
    return overview


def test_study_is_sent_once_with_a_report_of_what_exists(study, online, capsys):
    words, folder = study
    bench.study.main([*words, "logger=wandb"])
    overview, spec, stored = check_study(folder, online.runs_in()), spec_of(online), load_study(folder)
    tables = ["headline_ratio", "headline_speedup", "conditions", "results", "ranking", "ranking-figure"]
    tables += ["budgets", "tuning", "path/predict/ratio"]
    curves = ["loss", "test/loss", "test/accuracy", "grad/l1", "grad/phi"]
    shown = check_panels(spec, online.runs_in())
    assert [name for name in shown if "corpus" not in name and name != "performance-profile"] == [*tables, *curves * 2]
    headline = stored.conditions[stored.conditions["rule"] == "loss"]
    points = [(row["log₂ predicted ratio"], row["log₂ ‖∇F‖₁ ratio"]) for row in overview.table("headline_ratio")]
    np.testing.assert_allclose(2 ** np.array(points), headline[["predicted", "ratio"]])
    assert set(answer(private_study(stored))) <= {node.get("text") for node in nodes(spec)}
    assert f"/adagrad-bench/reports/report--{next(iter(online.reports))}" in capsys.readouterr().out

    assert "confidential" in stored.conditions["condition"][0]
    assert len({run.about["groupName"] for run in comparison_runs(online.runs_in()).values()}) == 2
    for secret in (b"confidential", b"secret", b"second.txt", str(folder.parent).encode()):
        assert secret not in b"".join(online.received)

    online.operations.clear()
    bench.report.main([f"out={folder}", "logger=wandb"])
    assert not {"UpsertBucket", "files", "upload"} & set(online.operations)
    assert (online.operations.count("upsertView"), len(online.reports)) == (1, 1)

    before = set(online.runs_in())
    online.received.clear()
    bench.study.main([*words, "seeds.compare=3", "logger=wandb"])
    check_study(folder, online.runs_in())
    check_panels(spec_of(online), online.runs_in())
    touched = {key for key in online.runs_in() if any(f"{key}/file_stream".encode() in r for r in online.received)}
    assert [online.runs_in()[key] for key in touched & before] == [overview]
    assert {online.runs_in()[key].config["seed"] for key in touched - before} == {2}


def test_the_report_has_the_pages_table_and_figures_but_no_error_and_no_version(online, tmp_path):
    options = {"optimizers": ["sgd", "adam", "muon"], "workloads": {"net": "image"}, "failed": ["muon"]}
    sweeps = {"net": {"data.path": ["secret.txt", "other.txt"]}}
    study = made_up_study(tmp_path, **options, sweeps=sweeps, edit=lambda c, o, r: r.update(packages={"secret": "1"}))
    bench.report.main([f"out={tmp_path}", "logger=wandb"])
    (overview,), shown = online.runs_in().values(), check_panels(spec_of(online), online.runs_in())
    assert shown[:3] == ["results", "ranking", "ranking-figure"]
    drawn = {path.stem for path in tmp_path.glob("figures/*.pdf")} - {"conditions", "legend", "ranking-validation"}
    assert sorted(name[:9] for name in shown[3:-3]) == sorted(name[:9] for name in drawn)
    printed = [[cell.text for cell in column.cells] for column in results_table(study).columns]
    assert [list(row.values())[1:] for row in overview.table("results")] == np.transpose(printed).tolist()
    assert not [key for key in overview.summary if key.startswith("h1")]
    for secret in (b"secret", b"needs a matrix"):
        assert secret not in b"".join(online.received)


def test_killed_upload_is_completed_and_not_doubled(study, online, followers):
    _, folder = study

    def kill_half_way(operation, body):
        if sum(bool(run.history) for run in list(online.runs.values())) >= 3 and b"wandb-history" in body:
            for child in followers():
                with suppress(psutil.NoSuchProcess):  # an earlier request has killed it
                    for process in (*child.children(), child):
                        process.kill()
            return "silence"
        return None

    online.fault = kill_half_way
    with pytest.raises(InputError, match=r"W&B failed.*Run the same command"):
        bench.report.main([f"out={folder}", "logger=wandb"])
    sent = [run for run in online.runs.values() if run.history]
    assert 3 <= len(sent) < load_study(folder).outcomes["folder"].nunique()
    for run in sent:
        if run.exit_code is None:
            del run.history[1:]  # as if the kill had come between two batches of rows
    online.fault = lambda *_: None
    send(folder, LOGGER)
    check_study(folder, online.runs_in())


def tiny_run(folder):
    bench.train.main(["model=linear", "data.subset=40", "steps=2", "probes=off", "device=cpu", f"out={folder}"])


def forget_receipts(folder):
    """As after a kill: the ids are known, and no upload is noted as complete."""
    for path in folder.rglob("wandb.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"copies": []}))


@pytest.mark.parametrize(("kept", "first"), [(0, "online"), (1, "online"), (3, "online"), (1, "offline")])
def test_rows_that_a_summary_has_overtaken_are_still_sent(tmp_path, online, monkeypatch, capsys, kept, first):
    """W&B's client resumes after the summary's step, and silently drops the rows before it."""
    tiny_run(tmp_path)
    monkeypatch.setenv("WANDB_MODE", first)
    send(tmp_path, LOGGER)
    monkeypatch.setenv("WANDB_MODE", "online")
    if first == "offline":
        sync(capsys.readouterr().out.splitlines()[-2], tmp_path)
    else:
        forget_receipts(tmp_path)
    (run,) = online.runs.values()
    assert run.summary["_step"] == 2
    del run.history[kept:]
    send(tmp_path, LOGGER)
    assert [(row["_step"], row["step"]) for row in run.history] == [(0, 0), (1, 1), (2, 2)]
    assert (run.summary["step"], run.summary["loss"], run.exit_code) == (2, run.history[-1]["loss"], 0)


def test_no_receipt_is_written_while_the_server_keeps_a_summary_that_is_ahead(tmp_path, online):
    tiny_run(tmp_path)
    send(tmp_path, LOGGER)
    forget_receipts(tmp_path)
    (run,) = online.runs.values()
    del run.history[1:]
    ahead = dict(run.summary)
    online.fault = lambda operation, _: setattr(run, "summary", ahead) if operation == "RunResumeStatus" else None
    with pytest.raises(InputError, match=r"W&B failed.*where a run stopped"):
        send(tmp_path, LOGGER)
    assert json.loads((tmp_path / "wandb.json").read_text())["copies"] == []


def test_no_receipt_is_written_when_only_wandbs_service_is_killed(tmp_path, online, followers):
    def kill_the_service(operation, body):
        if b"wandb-history" not in body:
            return None
        for child in followers():
            for process in child.children():
                process.kill()
        return "silence"

    tiny_run(tmp_path)
    online.fault = kill_the_service
    with pytest.raises(InputError, match="W&B failed"):
        send(tmp_path, LOGGER)
    assert json.loads((tmp_path / "wandb.json").read_text())["copies"] == []


def sync(printed, folder):
    settings, _, paths = printed.partition("with: ")[2].partition(" wandb sync ")
    environment = os.environ | dict(word.split("=") for word in settings.split())
    command = [sys.executable, "-m", "wandb", "sync", *shlex.split(paths)]
    subprocess.run(command, env=environment, cwd=folder, check=True, capture_output=True, timeout=300)


def test_offline_study_is_written_once_and_syncs_whole(study, online, offline_runs, monkeypatch, capsys):
    _, folder = study
    monkeypatch.setenv("WANDB_MODE", "offline")
    send(folder, LOGGER)
    send(folder, LOGGER)
    *_, printed, report = capsys.readouterr().out.splitlines()
    assert len(offline_runs(folder)) == load_study(folder).outcomes["folder"].nunique() + 1
    assert "Report needs a server" in report
    assert not online.received

    monkeypatch.setenv("WANDB_MODE", "online")
    sync(printed, folder)
    check_study(folder, online.runs_in())
    for path in (folder.parent, Path(sys.prefix), "confidential"):
        assert str(path).encode() not in b"".join(online.received)

    send(folder, LOGGER)
    check_study(folder, online.runs_in())
    assert not offline_runs(folder)


def test_each_project_gets_its_own_runs_and_one_report(tmp_path, online):
    tiny = ["model=linear", "data.subset=40", "steps=2", "probes=off", "device=cpu", f"out={tmp_path}"]
    bench.train.main(["-m", "seed=0,1", *tiny, "logger=wandb"])
    online.operations.clear()
    send(tmp_path, Logger("default-team", "adagrad-bench"))
    assert "UpsertBucket" not in online.operations
    assert check_panels(spec_of(online), online.runs_in()) == ["loss", "test/loss", "test/accuracy"]

    online.reports.clear()  # deleted in W&B
    send(tmp_path, LOGGER)
    receipt = json.loads((tmp_path / "wandb/report.json").read_text())
    (tmp_path / "wandb/report.json").write_text(json.dumps(receipt | {"copies": []}))  # killed just after the save
    send(tmp_path, LOGGER)
    assert len(online.reports) == 1

    send(tmp_path, Logger("other-team", "other"))
    for runs in (online.runs_in(), online.runs_in("other", "other-team")):
        assert [run.steps for run in runs.values()] == [[0, 1, 2]] * 2
        assert len({run.about["groupName"] for run in runs.values()}) == 1
    assert sorted(report["projectName"] for report in online.reports.values()) == ["adagrad-bench", "other"]


def test_study_needs_its_key_before_training_and_survives_a_dead_server(study, tmp_path, online, monkeypatch, capsys):
    words, _ = study
    online.fault = lambda *_: 401
    bench.study.main([*words, "logger=wandb"])
    assert "Warning: W&B failed" in capsys.readouterr().err
    monkeypatch.delenv("WANDB_API_KEY")
    with pytest.raises(InputError, match="no API key"):
        bench.study.main([*words, f"out={tmp_path / 'new'}", "logger=wandb"])
    assert not (tmp_path / "new").exists()


def test_defeats_and_unpredicted_pairs_stay_in_view(study, online):
    _, folder = study
    table = load_study(folder).conditions
    first = table["condition"] == table["condition"][0]
    table.loc[first, ["ratio", "speedup"]] = np.inf
    table.loc[~first, "predicted"] = np.nan
    table.to_csv(folder / "conditions.csv", index=False)
    shutil.rmtree(folder / "runs")
    send(folder, LOGGER)
    (overview,) = online.runs_in().values()
    assert check_panels(spec_of(online), online.runs_in())[:2] == ["unpredicted", "conditions"]
    assert len(overview.table("unpredicted")) == 1
    assert overview.table("conditions")[0]["ratio"] == "inf"


def test_a_study_with_dials_sends_its_verdicts_and_no_run_that_lacks_its_extra_coordinates(
    online, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    for name, words in (("secret.txt", "to be or not "), ("other.txt", "all the world is a stage ")):
        Path(name).write_text(words * 20)
    workload = "model=linear data=text data.context=2 data.path=other.txt data.subset=16 steps=4 batch_size=full"
    content = {
        "workloads": {"net": f"{workload} probes.count=2 probes.each_step=true probes.curvature_count=0"},
        "dials": {"curvature": "extra.curvature=4096,2", "corpus": "data.path=secret.txt,other.txt"},
        "optimizers": {"sgd": "optim=sgd optim.lr=0.01", "adagrad": "optim=adagrad optim.lr=0.01"},
        "seeds": {"tune": 1, "confirm": 0, "compare": 2},
    }
    Path("tiny.yaml").write_text(json.dumps(content))
    study = load_study(
        bench.study.main(["study=tiny.yaml", "out=out", "launcher.workers=1", "device=cpu", "logger=wandb"])
    )
    runs, spec = online.runs_in(), spec_of(online)
    (overview,) = [run for run in runs.values() if run.about["jobType"] == "overview"]
    assert check_panels(spec, runs)[:4] == ["dial/curvature/ratio", "dial/curvature/speedup", "dials", "conditions"]
    assert overview.summary["curvature/paper/ratio"] == "inconclusive"
    assert "h1/ratio" not in overview.summary
    drawn = study.conditions.query("dial == 'curvature' and rule == 'gradient'")[["r1", "ratio"]]
    points = [(row["log₂ R₁"], row["log₂ ‖∇F‖₁ ratio"]) for row in overview.table("dial/curvature/ratio")]
    np.testing.assert_allclose(2 ** np.array(points), drawn)
    assert answer(study)[0] in {node.get("text") for node in nodes(spec)}
    sent = {run.config["condition"] for run in comparison_runs(runs).values()}
    assert [name[: len("net / corpus path-")] for name in sent] == ["net / corpus path-"] * 2
    assert b"secret" not in b"".join(online.received)


@pytest.mark.parametrize(
    ("name", "kept"),
    [
        ("corpus data.path=my secret.txt batch_size=4 / plain", ("corpus data.path=", " batch_size=4 / plain")),
        ("data.root=secret", ("data.root=", "")),
        ("optim.state=secret/warm.pt", ("optim.state=", "")),
        ("on /home/secret/a.txt / rotated", ("on ", " / rotated")),
        (r"on C:\secret\a.txt", ("on ", "")),
        ("on C:/secret/a.txt", ("on ", "")),
        (r"on \\server\secret", ("on ", "")),
    ],
)
def test_a_path_in_a_name_is_hidden_and_the_rest_stays(name, kept):
    hidden = private_text(name)
    assert "secret" not in hidden
    assert (hidden[: len(kept[0])], hidden[len(kept[0]) + len("path-123456") :]) == kept
    assert hidden != private_text(name.replace("secret", "other"))


def test_only_paths_are_hidden_in_a_config():
    config = {"model": {"_target_": "my.build", "weights_file": "secret.pt", "shards": ["~/secret"], "width": 3}}
    hidden = private_config(config)["model"]
    assert "secret" not in str(hidden)
    assert (hidden["_target_"], hidden["width"]) == ("my.build", 3)
    assert private_text("cnn batch_size=32 / plain: test/loss") == "cnn batch_size=32 / plain: test/loss"


OWN = """
import torch
from bench.problem import Problem

def build(weights_file=None):
    inputs = torch.randn(24, 3)
    data = inputs, inputs.sum(1, keepdim=True)
    return Problem(
        model=torch.nn.Linear(3, 1),
        train=data,
        test=data,
        loss=lambda model, batch: (model(batch[0]) - batch[1]).square().mean(),
        scores=lambda model, batch: {"mae": (model(batch[0]) - batch[1]).abs().mean()},
    )

def probe(at):
    return {"below_zero": -float(at.grad.norm())}
"""
PROBE = "+probes.extra.mine._target_=own_wandb.probe"


def test_a_users_probe_reaches_the_run_and_the_report(plugin, train, online):
    plugin("own_wandb", OWN)
    stored = train(f"model=linear data.subset=40 steps=2 probes=light device=cpu logger=wandb {PROBE}")
    (run,) = online.runs.values()
    assert [-row["mine/below_zero"] for row in run.history] == pytest.approx(list(stored.metrics["grad/l2"]))
    send(stored.folder, LOGGER)
    assert "mine/below_zero" in check_panels(spec_of(online), online.runs_in())
    logarithmic = {node["metrics"][0]: node["yLogScale"] for node in nodes(spec_of(online)) if "yLogScale" in node}
    assert (logarithmic["loss"], logarithmic["mine/below_zero"]) == (True, False)


def test_a_study_of_a_users_problem_is_sent_with_its_scores_and_probes(plugin, online, tmp_path):
    plugin("own_wandb", OWN)
    problem = "problem=custom problem._target_=own_wandb.build +problem.weights_file=secret.pt"
    content = {
        "workloads": {"own": f"{problem} batch_size=full steps=4 probes.count=2 {PROBE}"},
        "optimizers": {"sgd": "optim=sgd optim.lr=0.1", "adagrad": "optim=adagrad optim.lr=0.1"},
        "seeds": {"tune": 1, "compare": 2},
    }
    (tmp_path / "tiny.yaml").write_text(json.dumps(content))
    words = [f"study={tmp_path / 'tiny.yaml'}", f"out={tmp_path / 'out'}", "launcher.workers=1", "device=cpu"]
    folder = bench.study.main([*words, "logger=wandb"])
    overview = check_study(folder, online.runs_in())
    assert {"test/mae", "path/mine/below_zero"} <= set(check_panels(spec_of(online), online.runs_in()))
    sent = [row["value"] for row in overview.table("path/mine/below_zero")]
    assert sent == list(load_study(folder).geometry["mine/below_zero"])
    assert b"secret" not in b"".join(online.received)


def test_what_an_earlier_release_may_have_miscomputed_is_not_sent(plugin, train, online, tmp_path, capsys):
    plugin("own_optimizer", "import torch\n\nclass Mine(torch.optim.SGD):\n    pass\n")
    tiny = "model=linear data.subset=40 steps=2 probes=off device=cpu"
    train(tiny, tmp_path / "runs/ours")
    train(f"{tiny} optim=custom optim._target_=own_optimizer.Mine optim.lr=0.1", tmp_path / "runs/theirs")
    for path in tmp_path.glob("runs/*/plan.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"version": "0.1.0"}))
    send(tmp_path / "runs", LOGGER)
    assert [run.config["choices"]["optim"] for run in online.runs.values()] == ["adagrad"]
    assert "Left out: 1 run" in capsys.readouterr().out
