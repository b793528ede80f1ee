import importlib
import itertools
import os
import shlex
import sys
import textwrap

import pytest
import torch
from hypothesis import settings

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("quick")

# Tests run side by side, and so do the commands that they start.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BENCH_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def device():
    """The GPU where there is one: the same tests must pass on it."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture
def settings_of():
    """Settings from the words of a command line."""
    from bench.config.overrides import configure, single
    from bench.config.settings import Settings

    return lambda words="": Settings.of(configure("train", single(words.split())))


@pytest.fixture
def train(tmp_path):
    """Run `bench.train` in this process, each time in a new folder unless `out` is given, and load the runs."""
    from bench.results import load_run
    from bench.train import main

    counter = itertools.count()

    def run(words, out=None):
        runs = [load_run(path) for path in main([*shlex.split(words), f"out={out or tmp_path / str(next(counter))}"])]
        return runs if "-m" in words.split() else runs[0]

    return run


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    """Write a module outside the checkout, as a user would. Writing it again is like starting a new process."""
    from bench.config import identity, sources

    folder, names = tmp_path / "own project", set()
    folder.mkdir()
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def forget():
        for name in names:
            sys.modules.pop(name, None)
        sources._sources.cache_clear()
        identity.look_again()
        importlib.invalidate_caches()

    def write(name, source):
        (folder / f"{name}.py").write_text(textwrap.dedent(source))
        names.add(name)
        forget()
        return folder

    yield write
    forget()


@pytest.fixture(scope="session")
def dial_tables():
    """Makes up conditions.csv and seeds.csv, from each dial's slope in each network."""
    import numpy as np
    import pandas as pd

    def densities(dial, factor):
        """φ(∇F), φ̃(L) and φ(σ), of which the dial moves one so that its R grows by `factor`."""
        moved = {"gradient": (2, 0, 0), "noise": (0, 0, -4), "placebo": (0, 0, 0)}.get(dial, (0, -2, 0))
        return np.array([1e-4, 2.5e-3, 0.25]) * factor ** np.array(moved, float)

    def make(planted, doses=5, seeds=5, dose_noise=0.02, seed_noise=0.03):
        rng, conditions, by_seed = np.random.default_rng(0), [], []
        for dial, slopes in planted.items():
            for network, slope in zip(("mlp", "cnn", "gpt"), slopes, strict=False):
                for factor in np.geomspace(1, 100, doses):
                    grad, curvature, noise = densities(dial, factor)
                    r1, r2 = (grad / curvature) ** 0.5, grad**0.5 / (noise * curvature) ** 0.25
                    about = {"workload": network, "dial": dial, "dose": f"{factor:.3g}", "speedup_bound": ""}
                    about |= {"grad_phi": grad, "curvature_phi": curvature, "noise_phi": noise, "predicted": r1}
                    about |= {"r1": r1, "r2": r2, "c1": curvature**-0.5, "c2": noise**-0.25}
                    for rule in ("loss", "gradient"):
                        name = {"condition": f"{network} / {dial} {factor:.3g}", "rule": rule}
                        name |= {"baseline": "sgd", "challenger": "adagrad"}
                        logs = slope * np.log(0.2 * factor) + dose_noise * rng.normal(size=(2, 1))
                        own = np.exp(logs + seed_noise * rng.normal(size=(2, seeds)))
                        by_seed += [name | {"seed": s, "ratio": a, "speedup": b} for s, (a, b) in enumerate(own.T)]
                        conditions.append(name | about)
                        for key, values in zip(("ratio", "speedup"), own, strict=True):
                            low, middle, high = np.quantile(values, [0, 0.5, 1])
                            conditions[-1] |= {key: middle, f"{key}_low": low, f"{key}_high": high}
        return pd.DataFrame(conditions), pd.DataFrame(by_seed)

    return make
