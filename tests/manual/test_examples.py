"""Each page's commands and Python, in order, in an empty folder, at a small size."""

import importlib
import re
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from PIL import Image

from bench import lower_bound, predict, report, study, train

ROOT = Path(__file__).parents[2]
SMALL = "steps=4 batch_size=4 probes.count=1 probes.curvature_count=0 probes.curvature_examples=4 probes.budget=12"
FEW = "data.subset=8 data.test_subset=4"
BRIEF = "seeds.tune=1 seeds.compare=2 grid.size=3 grid.limit=3 launcher.workers=1"
ONE_WORKLOAD = {
    "quick": f"only=mlp {FEW}",
    "paper": f"only=digits_mlp {FEW}",
    "paper_cpu": f"only=digits_mlp {FEW}",
    "leaderboard": f"only=fashion_mlp paths.fashion_mnist=photos data.validation=0.2 {FEW}",
    "autoencoder.yaml": "",
    "synthetic": "only=control data.dimension=16",
}
STAND_INS = {"fashion_mnist": "photos", "cifar10": "photos", "shakespeare": "corpus.txt"}
READERS = {
    "train": lambda words: train.read_runs([word for word in words if word[0] != "-"], "-m" in words),
    "study": study.read_request,
    "predict": predict.read_request,
    "report": report.read_request,
    "lower_bound": lower_bound.read_request,
}


@pytest.fixture(autouse=True)
def _readers_folder(tmp_path, monkeypatch):
    """With the reader's own data that the pages speak of, and with no way to a network or a cluster."""
    matplotlib.use("agg")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *_, **__: pytest.fail(f"An example reached for {host}."))
    Path("empty.conf").write_text("NoSuchKey=1\n")
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "empty.conf"))
    Path("corpus.txt").write_text("".join(f"{n} times {n} is {n * n}.\n" for n in range(400)))
    Path("reviews.csv").write_text("text,stars\n" + "".join(f"review number {n},{n % 3 + 1}\n" for n in range(90)))
    Path("houses.csv").write_text(
        "area,town,price\n" + "".join(f"{30 + n * 7 % 50},{'ab'[n % 2]},{n * 37 % 101}\n" for n in range(90))
    )
    for index, pixels in enumerate(np.random.default_rng(0).integers(256, size=(90, 8, 8, 3), dtype=np.uint8)):
        (folder := Path("photos", "ab"[index % 2])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{index}.png")


def commands(text):
    """The words of each command, without its leading variables or the folder of its program."""
    subprocess.run(["bash", "-n"], input=text.encode(), check=True)
    for line in re.split(r"\n|&&", text.replace("\\\n", " ")):
        words = shlex.split(line, comments=True)
        while words and re.match(r"[A-Z_]+=", words[0]):
            words.pop(0)
        if words:
            yield [re.sub(r"^\.venv/bin/|(?<=^python)3$", "", words[0]), *words[1:]]


def shrunk(name, words):
    keys = dict(word.split("=", 1) for word in words if "=" in word)
    if name == "study":
        extra = f"{SMALL} {BRIEF} {ONE_WORKLOAD.get(keys['study'], FEW)}"
        extra += " tuning.budget=2 seeds.confirm=0" * (keys["study"] in ("compare.yaml", "leaderboard"))
        extra += " dry_run=true" * (keys.get("launcher") == "slurm")
    elif name == "train":
        extra = f"{SMALL} {FEW * (keys.get('data') not in ('noise', 'zipf') and 'problem' not in keys)}"
        extra += " data.classes=8 data.examples=64 data.features=16" * (keys.get("data") == "zipf")
        extra += " seed=0,1" * ("," in keys.get("seed", ""))
        extra += " data.size=8" * ("data.size" in keys)
        extra += f" data.path={STAND_INS[keys['data']]}" if keys.get("data") in STAND_INS else ""
    elif name == "predict":
        extra = f"steps=200 batch_size=4 {FEW * ('problem' not in keys)}"
        extra += " probes.curvature_examples=4 probes.budget=12" * ("probes.curvature" in keys)
    else:
        return words
    return [*words, *extra.split()]


def run_ours(name, words):
    asked = READERS[name](words)  # as written, since shrinking replaces some keys
    if "logger=wandb" in words:
        if name == "study":
            asked.folder.mkdir(parents=True)  # a later command may name it
        return
    main = importlib.import_module(f"bench.{name}").main
    if "--help" in words:
        with pytest.raises(SystemExit, match="0"):
            main(words)
    else:
        main(shrunk(name, words))


def check_other(program, words, monkeypatch):
    """A command that installs, submits or takes long is only read."""
    for word in words:
        if re.match(r"(tests|slurm|benchmarks|docs)/", word):
            assert (ROOT / word).exists()
    if program == "sbatch":
        READERS["train"](words[1:])
    elif program in ("pip", "venv", "wandb"):  # each reads the words before --help, and refuses a bad one
        subprocess.run([sys.executable, "-m", program, *words, "--help"], check=True, capture_output=True)
    elif program == "benchmarks":
        monkeypatch.setattr(sys, "argv", [program, *words])
        monkeypatch.setattr("benchmarks.__main__.keep_freed_memory", sys.exit)  # its first act after reading them
        with pytest.raises(SystemExit, match=r"^$"):
            importlib.import_module("benchmarks.__main__").main()
    else:
        assert program in ("python", "pytest", "ruff", "mypy", "lint-imports", ".")


def test_examples_run(page, tmp_path, monkeypatch):
    page.save_files(tmp_path)
    importlib.invalidate_caches()
    namespace = {"__name__": "example"}
    for language, name, text in page.blocks:
        assert language in ("sh", "python", "yaml", "latex", "text"), f"Give this block a language:\n{text}"
        if language == "python" and not name:
            exec(compile(text, page.path.name, "exec"), namespace)
        if language == "latex" and shutil.which("pdflatex"):
            subprocess.run(["pdflatex", "-halt-on-error", name], input=b"", check=True)
        for words in commands(text) if language == "sh" else ():
            program, *words = words[2:] if words[:2] == ["python", "-m"] else words
            if program.startswith("bench."):
                run_ours(program.removeprefix("bench."), words)
            else:
                check_other(program, words, monkeypatch)
