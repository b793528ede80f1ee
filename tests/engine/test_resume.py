import errno
import itertools
import os
import shutil
import signal

import pytest
import torch

from bench import signals
from bench.errors import InputError
from bench.results.files import locked

SMALL = "steps=70 batch_size=8 model.channels=[2] data.subset=40 data.test_subset=16 probes.every=30 device=cpu"


def contents(folder):
    """Every result, but for the timing in the summary."""
    files = [
        path for path in folder.rglob("*") if path.suffix in (".csv", ".safetensors") or path.name == "checkpoint.pt"
    ]
    assert files
    return {path.relative_to(folder): path.read_bytes() for path in files}


@pytest.fixture
def interrupt(monkeypatch):
    """Make a signal arrive at the nth of the places where the code looks for one. Returns how many it passed."""

    def run(action, nth):
        calls = itertools.count(1)

        def check():
            if next(calls) == nth:
                raise signals.Interrupted(signal.SIGTERM)

        with monkeypatch.context() as patch:
            patch.setattr(signals, "check", check)
            if nth:
                with pytest.raises(signals.Interrupted):
                    action()
            else:
                action()
        return next(calls) - 1

    return run


@pytest.mark.parametrize(
    "words",
    [
        "optim=adam schedule=cosine probes.warm=true probes.save=all",
        "-m optim.lr=0.1,0.2 seed=0,1 basis=equalised model.norm=batch sampling=shuffle probes=off",
        "-m optim=adamw optim.weight_decay=0.1,0.01 warmup=5,40 probes=off",
        "-m optim=custom optim._target_=torch.optim.NAdam +optim.momentum_decay=0.1,0.01 clip=0.1,1 probes=off",
        "model.dropout=0.3 optim=momentum warmup=40 probes=light",
        "-m optim.lr=0.1,0.2 basis=rotated basis.fraction=0.3 probes=off",
        *(
            f"{optim} batch_size=full probes=off probes.each_step=true noise.kappa=0.1 noise.coordinates=9"
            for optim in ("-m optim.lr=0.1,0.2 seed=0,1", "optim=custom optim._target_=mine.Sharpness")
        ),
        *(f"optim=custom optim._target_=mine.{name} probes=off" for name in ("Langevin", "Normalised", "Averaged")),
        # Stacked, one for each member, with a closure, and with the gradient's graph.
        *(
            f"-m optim=custom optim._target_={name} optim.lr=0.01,0.02 probes=off {more}"
            for name, more in {
                "torch.optim.NAdam": "model.dropout=0.3 schedule=cosine basis=spiked",
                "torch.optim.Adafactor": "",
                "mine.Averaged": "",
                "schedulefree.AdamWScheduleFree": "basis=rotated",
            }.items()
        ),
        # On one flat vector: stacked, and one for each member of a larger model.
        "-m optim=custom optim._target_=schedulefree.AdamWScheduleFree optim.lr=0.01,0.02,0.03 probes=off",
        "-m optim=custom optim._target_=torch.optim.NAdam optim.lr=1e-3,2e-3,3e-3 probes=off model.hidden=[9000]",
        "optim=custom optim._target_=torch.optim.LBFGS +optim.max_iter=2 optim.lr=0.01 probes=off",
        "optim=custom optim._target_=pytorch_optimizer.AdaHessian optim.lr=0.01 probes=off basis=spiked",
    ],
)
def test_resumed_run_equals_unbroken_run(train, interrupt, own_optimizers, tmp_path, words):
    train(f"{SMALL} {words} steps=0")  # fills the caches, whose filling also looks for signals
    places = interrupt(lambda: train(f"{SMALL} {words}", out=tmp_path / "whole"), None)
    for _ in range(2):
        interrupt(lambda: train(f"{SMALL} {words}", out=tmp_path / "broken"), places * 2 // 5)
        (progress,) = (tmp_path / "broken").rglob("progress.pt")
    assert torch.load(progress)["step"] >= 30
    train(f"{SMALL} {words}", out=tmp_path / "broken")
    assert contents(tmp_path / "broken") == contents(tmp_path / "whole")
    assert not progress.exists()


@pytest.mark.parametrize(
    "words",
    [
        "+problem.parts=[CountsInADict,OwnGenerators,CountsInAGlobal,Constrained,SkippedAtRandom,Pruned] basis=rotated",
        "problem._target_=tests.engine.test_problems.curriculum",
        "+problem.parts=[CountsInAnIterator]",  # it cannot be saved, and starts again
        "-m +problem.parts=[Gaussian] optim=custom optim._target_=tests.engine.test_any_optimizer.Late "
        "optim.lr=0.01,0.02 +optim.then=closure",  # the cohort fails at step 31, and its members start again alone
    ],
)
def test_a_problem_with_state_of_its_own_resumes_exactly(train, interrupt, tmp_path, words):
    words = f"steps=40 batch_size=4 probes=off probes.count=1 {words}"
    words = f"problem=custom problem._target_=tests.engine.awkward.build {words}"
    train(f"{words} steps=0")
    places = interrupt(lambda: train(words, out=tmp_path / "whole"), None)
    for share in (0.2, 0.3, 0.2):
        interrupt(lambda: train(words, out=tmp_path / "broken"), int(places * share))
    assert bool(list((tmp_path / "broken").rglob("progress.pt"))) != ("Iterator" in words)
    train(words, out=tmp_path / "broken")
    assert contents(tmp_path / "broken") == contents(tmp_path / "whole")


def test_an_optimizers_state_is_saved_however_large_it_is(train, interrupt, tmp_path, monkeypatch):
    monkeypatch.setattr("bench.state.LARGE_BYTES", 8)
    words = f"{SMALL} probes=off optim=custom optim._target_=torch.optim.Adagrad"
    places = interrupt(lambda: train(words, out=tmp_path / "whole"), None)
    interrupt(lambda: train(words, out=tmp_path / "broken"), places // 2)
    assert torch.load(tmp_path / "broken" / "progress.pt")["step"] > 0
    assert contents(train(words, out=tmp_path / "broken").folder) == contents(tmp_path / "whole")


def test_a_cohort_resumes_with_its_recorded_members_and_threads(train, interrupt, tmp_path):
    words = f"-m {SMALL} probes=light"
    places = interrupt(lambda: train(f"{words} optim.lr=0.1,0.2,0.3", out=tmp_path / "whole"), None)
    interrupt(lambda: train(f"{words} optim.lr=0.1,0.2,0.3", out=tmp_path / "broken"), places // 2)
    shutil.move(tmp_path / "broken", tmp_path / "moved")
    torch.set_num_threads(2)
    try:
        _, added = train(f"{words} optim.lr=0.2,0.4", out=tmp_path / "moved")
    finally:
        torch.set_num_threads(1)
    shutil.rmtree(added.folder)
    assert contents(tmp_path / "moved") == contents(tmp_path / "whole")


def test_a_finished_run_is_left_alone_unless_overwritten(train):
    run = train(f"{SMALL} probes=off")
    (run.folder / "notes.txt").write_text("mine")
    stamps = {path: path.stat().st_mtime_ns for path in run.folder.iterdir()}
    train(f"{SMALL} probes=off", out=run.folder)
    assert stamps == {path: path.stat().st_mtime_ns for path in run.folder.iterdir()}
    train(f"{SMALL} probes=off overwrite=true", out=run.folder)
    assert (run.folder / "summary.json").stat().st_mtime_ns != stamps[run.folder / "summary.json"]
    assert (run.folder / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("words", ["seed=1", "optim.lr=0.2 overwrite=true"])
def test_another_runs_folder_is_never_overwritten(train, words):
    run = train(f"{SMALL} probes=off")
    before = contents(run.folder)
    with pytest.raises(InputError, match="another run's results"):
        train(f"{SMALL} probes=off {words}", out=run.folder)
    assert contents(run.folder) == before


def test_two_processes_never_write_one_run(train, tmp_path):
    with locked(tmp_path / "run"), pytest.raises(InputError, match="Another process is writing"):
        train(f"{SMALL} probes=off", out=tmp_path / "run")
    assert not (tmp_path / "run" / "plan.json").exists()


@pytest.mark.parametrize(
    "damage", [lambda b: b[: len(b) // 2], lambda b: b[:200] + bytes([b[200] ^ 1]) + b[201:], lambda b: b""]
)
def test_a_damaged_checkpoint_is_named_and_harms_nothing(train, interrupt, tmp_path, damage):
    words, out = f"{SMALL} probes=light", tmp_path / "run"
    interrupt(lambda: train(words, out=out), 60)
    (out / "progress.pt").write_bytes(damage((out / "progress.pt").read_bytes()))
    before = contents(out)
    with pytest.raises(InputError, match=r"progress\.pt is damaged"):
        train(words, out=out)
    assert contents(out) == before
    (out / "progress.pt").unlink()
    assert contents(train(words, out=out).folder) == contents(train(words).folder)


def test_a_full_disk_gives_a_clear_error_and_leaves_the_last_save_whole(train, interrupt, tmp_path, monkeypatch):
    words, out = f"{SMALL} probes=light", tmp_path / "run"
    interrupt(lambda: train(words, out=out), 60)
    saved = (out / "progress.pt").read_bytes()

    def full(descriptor):
        if os.fstat(descriptor).st_size > len(saved) // 2:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(InputError, match=r"progress\.pt: No space left on device"):
            train(f"{words} save_seconds=0", out=out)
    assert (out / "progress.pt").read_bytes() == saved
    assert not list(out.rglob("*.partial"))
    assert contents(train(words, out=out).folder) == contents(train(words).folder)
