import json
import shutil
from html.parser import HTMLParser
from pathlib import Path

import pytest
import yaml

from bench import study as study_command
from bench.report import write_report
from tests.made_up import made_up_study

FIRST_RELEASE = Path(__file__).parents[1] / "format/format-1"
STUDY = {
    "workloads": {"<b>& a_b%": "model=linear", "_$x$ [y]": "model=mlp model.hidden=[3] model.activation=relu"},
    "shared": "data=digits data.subset=48 data.test_subset=16 steps=8 probes.count=3 probes.curvature_count=1",
    "optimizers": {"sgd": "optim=sgd", "=</svg>$x$": "optim=adagrad", "norm": "optim=adagrad_norm"},
    "bases": ["plain", "rotated"],
    "seeds": {"tune": 1, "compare": 3},
    "grid": {"size": 3, "limit": 3},
}


class Page(HTMLParser):
    """A report as a parser sees it: its tags, and its pieces of text."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text(encoding="utf-8"))
        self.ids = [attributes["id"] for _, attributes in self.tags if "id" in attributes]
        self.links = [attributes["href"] for tag, attributes in self.tags if tag == "a"]

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text.strip())


class Copy:
    """A study's records without its runs, to be edited and reported on."""

    def __init__(self, source, folder):
        self.folder = folder
        shutil.copytree(source, folder, ignore=shutil.ignore_patterns("runs"))
        self.manifest = json.loads((folder / "study.json").read_bytes())

    def arm(self, condition, optimizer):
        arms = list(self.manifest["conditions"][condition]["arms"].values())
        return self.folder / "arms" / f"{arms[optimizer]['record']}.json"

    def edit(self, condition, optimizer, change):
        record = json.loads(self.arm(condition, optimizer).read_bytes())
        change(record)
        self.arm(condition, optimizer).write_text(json.dumps(record))

    def diverge(self, condition, optimizer, stable=True):
        """On every fresh seed. Unless `stable`, at every step size too, so that there are no fresh runs."""
        record = json.loads(self.arm(condition, optimizer).read_bytes())
        for choice in record["choices"].values():
            for run in choice["runs"]:
                run.update(diverged=True, rows=[run["rows"][0], {"step": 4, "loss": None, "grad/l1": None}])
            if not stable:
                choice.update(runs=[], lr=None, edge="low")
        for trial in record["trials"] * (not stable):
            trial.update(diverged=1, loss=None, drop=None, gradient=None)
        self.arm(condition, optimizer).write_text(json.dumps(record))

    def report(self):
        (self.folder / "study.json").write_text(json.dumps(self.manifest))
        return Page(write_report(self.folder))


@pytest.fixture(scope="session")
def reported(tmp_path_factory):
    """A real study of four conditions and three optimizers, with awkward names, and its report."""
    folder = tmp_path_factory.mktemp("reported")
    (folder / "awkward.yaml").write_text(yaml.safe_dump(STUDY, sort_keys=False))
    study_command.main([f"study={folder / 'awkward.yaml'}", f"out={folder / 'out'}", "device=cpu"])
    write_report(folder / "out")
    return folder / "out"


@pytest.fixture(scope="session")
def twelve(tmp_path_factory):
    """The report of a made-up study of twelve optimizers, with a swept key, a divergence and a failure."""
    study = made_up_study(
        tmp_path_factory.mktemp("twelve"),
        workloads={"digits_mlp": "image", "pydoc_gpt": "language"},
        sweeps={"digits_mlp": {"batch_size": [16, 64]}},
        failed=[("pydoc_gpt / plain", "muon")],
        diverged=[("pydoc_gpt / plain", "lion")],
    )
    return write_report(study.folder).parent


@pytest.fixture
def copy(reported, tmp_path):
    return Copy(reported, tmp_path / "copy")


@pytest.fixture
def stored_run(tmp_path):
    """As the first release wrote it."""
    return shutil.copytree(FIRST_RELEASE / "run", tmp_path / "run")


@pytest.fixture
def stored_study(tmp_path):
    """As the first release wrote it, without its runs."""
    return Copy(FIRST_RELEASE / "study", tmp_path / "study")


@pytest.fixture
def parse():
    return Page
