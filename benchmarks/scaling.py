"""Time and memory at ten times the examples, parameters, steps, optimizers, trials or workloads.

Each case runs in a process of its own, forked after the imports, so that its peak memory is its own.
"""

import contextlib
import io
import tempfile
from collections.abc import Iterator
from importlib import import_module

from benchmarks.setting import Row, Setting, apart

BASE = (
    "model=mlp model.hidden=[32] data=fashion_mnist data.subset=4000 steps=400 probes.count=2 probes.curvature_count=0"
)
LARGER = {"examples": "data.subset=40000", "parameters": "model.hidden=[320]", "steps": "steps=4000 probes.count=20"}


def rows(setting: Setting) -> Iterator[Row]:
    cases = [(f"10× the {name}", "train", BASE, f"{BASE} {words}") for name, words in LARGER.items()]
    sizes = {"optimizers": 2, "trials": 8, "workloads": 1}
    cases += [
        (f"10× the {name}", "study", _study(**sizes), _study(**sizes | {name: 10 * n})) for name, n in sizes.items()
    ]
    small = {}
    for work, module, base, larger in (case for case in cases if setting.wants(case[0])):
        if base not in small:
            small[base] = apart(_run, setting, module, base)
        (seconds, memory), (before, less) = apart(_run, setting, module, larger), small[base]
        yield Row(
            f"bench.{module}, {work}", seconds, "the small case", before, note=f"{memory:.2f} GB against {less:.2f}"
        )


def _study(optimizers: int, trials: int, workloads: int) -> str:
    """With its report. The lines differ in one number, so that none shares a run with another."""
    lines = [
        f"'optimizers.o{n}=optim=adam optim.eps={n + 1}e-8 optim.betas.0=interval(0.5,0.99)'" for n in range(optimizers)
    ]
    lines += [f"'workloads.w{n}=model=mlp model.hidden=[32] data.seed={n}'" for n in range(workloads)]
    lines += ["optimizers.sgd=null optimizers.adagrad=null baseline=o0 bases=[plain] gradient_rule=false probes=off"]
    only = ",".join(f"w{n}" for n in range(workloads))
    return (
        f"study=quick {' '.join(lines)} only=[{only}] tuning.budget={trials} steps=100 seeds.tune=1 launcher.workers=1"
    )


def _run(setting: Setting, module: str, line: str) -> tuple[float, float]:
    """Seconds, and the peak GB of the GPU or of the process."""
    main, quiet = import_module(f"bench.{module}").main, io.StringIO()
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(quiet), contextlib.redirect_stderr(quiet):
        seconds = setting.seconds(lambda: main([*setting.words(line), f"out={out}"]))
    return seconds, setting.peak()
