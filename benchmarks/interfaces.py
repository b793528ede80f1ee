"""Each feature through each interface, on a small input and on a large one, and then whole commands."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from bench.callbacks import GradientNoise
from bench.config import plugins
from bench.config.overrides import choices
from bench.predict import predict
from bench.probes import measure
from benchmarks import users
from benchmarks.cases import Case, in_process, timed
from benchmarks.setting import Row, Setting
from benchmarks.stock import fit

STEPS = 400
SIZES = {  # the width of the user's network, a pretrained model, sentences in its Trainer, and a dial's network
    "small": (16, f"{users.MINILM} model.lora=8 data=sst2 data.max_length=16", 32, "mlp"),
    "large": (256, f"{users.MINILM} data=sst2 data.max_length=32", 256, "gpt"),
}
NADAM, MINE = "optim=custom optim._target_=torch.optim.NAdam", "+probes.extra.mine._target_=benchmarks.users.along"
BRIEFLY = "seeds.tune=1 seeds.confirm=1 seeds.compare=2"
STUDY = """
workloads: {{own: {problem} steps=60 probes.count=4 probes.curvature=false}}
optimizers: {{sgd: optim=sgd, other: {optimizer}}}
bases: [plain]
"""


def rows(setting: Setting) -> Iterator[Row]:
    from transformers import Trainer  # noqa: F401  (its seconds of imports belong to no row)

    with tempfile.TemporaryDirectory() as name:
        for size in SIZES:
            yield from timed(setting, _features(setting, size, Path(name)), f", {size}")
        yield from timed(setting, _commands(setting))
        yield from _loading(setting, Path(name))


def _features(setting: Setting, size: str, folder: Path) -> dict[str, Case]:
    """These run in this process, so their times leave out the imports."""
    width, pretrained, sentences, network = SIZES[size]
    train, study, guess = (partial(in_process, setting, module) for module in ("train", "study", "predict"))
    problem = f"problem=custom problem._target_=benchmarks.users.problem +problem.width={width}"
    own = f"{problem} steps={STEPS}"
    light, sweep = f"{own} probes=light", f"-m {own} probes=off optim.lr=1e-4,3e-4,1e-3,3e-3"
    tuning = f"model=pretrained model.name={pretrained} data.subset=8 data.test_subset=8 batch_size=2"
    for name, optimizer in {"ours": "optim=adam", "own": f"{NADAM} optim.lr=0.001"}.items():
        (folder / f"{name}.yaml").write_text(STUDY.format(problem=problem, optimizer=optimizer))

    def measured(**options: object) -> object:
        built = users.problem(width)
        built.model.to(setting.device)
        return measure(built, batch_size=users.BATCH, curvature_examples=256, **options)  # type: ignore[arg-type]

    def lightning(*callbacks: GradientNoise) -> None:
        fit(setting, users.Regressor(width), callbacks, users.batches(width, STEPS))

    noise, mine = partial(GradientNoise, users.Regressor.loss, STEPS // 10), {"mine": users.along}
    return {
        "stock Lightning": Case(lambda _: lightning()),
        "Lightning's callback": Case(lambda _: lightning(noise()), "stock Lightning"),
        "own probe, Lightning's callback": Case(lambda _: lightning(noise(extra=mine)), "Lightning's callback"),
        "Problem, bench.train": Case(train(light), "Lightning's callback"),
        "from_lightning, bench.train": Case(
            train(light.replace("users.problem", "users.from_lightning")), "Problem, bench.train"
        ),
        "own probe, bench.train": Case(train(f"{light} {MINE}"), "Problem, bench.train"),
        "Problem, measure": Case(lambda _: measured()),
        "own probe, measure": Case(lambda _: measured(curvature=False, extra=mine)),
        "Problem, bench.train -m": Case(train(f"{sweep} optim=adam")),
        "own optimizer, bench.train -m": Case(train(f"{sweep} {NADAM}"), "Problem, bench.train -m"),
        "Problem, bench.study": Case(study(f"study={folder / 'ours.yaml'} {BRIEFLY}")),
        "own optimizer, bench.study": Case(study(f"study={folder / 'own.yaml'} {BRIEFLY}"), "Problem, bench.study"),
        "dial, bench.study": Case(study(f"study=dials 'only=[{network},curvature]' steps=50 {BRIEFLY}")),
        "Problem, bench.predict": Case(guess(own)),
        "race, bench.predict": Case(guess(f"{own} race=true")),
        "race, predict()": Case(lambda _: predict(users.problem(width), batch_size=32, steps=STEPS, race=True)),
        "pretrained, bench.train": Case(train(f"{tuning} steps=4 probes=light probes.count=1")),
        "pretrained, bench.predict": Case(guess(tuning)),
        "stock Hugging Face Trainer": Case(partial(users.fine_tune, sentences, False)),
        "Hugging Face's callback": Case(partial(users.fine_tune, sentences, True), "stock Hugging Face Trainer"),
    }


def _commands(setting: Setting) -> dict[str, Case]:
    """These are new processes, timed whole."""

    def command(module: str, *words: str, status: int = 0) -> Case:
        def work(out: Path) -> None:
            line = [sys.executable, "-m", f"bench.{module}", f"out={out}", *words]
            if subprocess.run(line, capture_output=True).returncode != status:
                raise RuntimeError(f"{' '.join(line)} failed.")

        return Case(work)

    return {
        "command: bench.train --help": command("train", "--help"),
        "command: bench.train, a mistyped name": command("train", "optim=adagard", status=2),
        "command: bench.train optim=adagrad": command("train", *setting.words("optim=adagrad")),
        "command: bench.study study=quick": command("study", *setting.words("study=quick")),
        "command: bench.lower_bound": command("lower_bound", "optim=adagrad"),
    }


def _loading(setting: Setting, out: Path) -> Iterator[Row]:
    before = os.environ.get("BENCH_CACHE")
    os.environ["BENCH_CACHE"] = str(out / "cache")
    for name in (
        "digits",
        *["fashion_mnist"] * bool(setting.root),
        *(n for n in choices("data") if n in setting.paths),
    ):
        if setting.wants(work := f"loading {name}, from the cache"):
            load = partial(plugins.build, "data", setting.settings(f"data={name}").parts["data"])
            first = setting.seconds(load)
            yield Row(work, setting.seconds(load), "the first time", first, "ms")
    os.environ["BENCH_CACHE"] = before or ""
