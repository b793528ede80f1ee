import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import yaml
from torch import nn
from torch.nn import functional

from bench import report
from bench.config.settings import Machine
from bench.errors import InputError
from bench.experiment.arm_runs import for_tuning, record_name
from bench.experiment.arms import StudyRunner
from bench.experiment.design import Extra
from bench.experiment.extra import Springs
from bench.launchers import local
from bench.problem import Problem
from bench.results import load_run, load_study
from bench.results.study_folder import StudyFolder
from bench.study import main, read_request
from bench.train import main as train

M = 10_000
STUDY = """
workloads:
  net: model=mlp model.hidden=[4] data.subset=32 data.test_subset=16
shared: steps=30 batch_size=full probes.each_step=true probes.count=2 probes.curvature_count=0
dials:
  curvature: extra.curvature=4096,64,2
  gradient: extra.curvature=4096 extra.gradient=1,16
  noise: noise.kappa=0.1 noise.coordinates=256,1
  small: extra.curvature=4096,2 optim.eps=1e-12
seeds: {tune: 1, confirm: 1, compare: 2}
grid: {size: 3}
"""


class Network(nn.Module):
    def __init__(self, count, curvature, start):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 6), nn.Tanh(), nn.Linear(6, 3))
        self.z = nn.Parameter(torch.full((len(curvature),), start, dtype=torch.float64)) if count else None
        self.curvature = curvature


def loss(model, batch):
    spring = 0 if model.z is None else (model.curvature * model.z.square()).sum() / 2
    return functional.cross_entropy(model.layers(batch[0]), batch[1]) + spring


def problem(count=0, curvature=0.0, start=0.0):
    """A network with M real coordinates beside it, of which `count` have curvature."""
    examples = torch.Generator().manual_seed(0)
    data = torch.randn(24, 8, generator=examples, dtype=torch.float64), torch.randint(3, (24,), generator=examples)
    model = Network(count, (torch.arange(M) < count).double() * curvature, start).double()
    return Problem(model, data, loss)


def trained(folder, *words):
    shared = f"problem=custom problem._target_={__name__}.problem batch_size=full precision=float64 steps=25"
    probes = "probes.each_step=true probes.count=1 probes.curvature_count=0"
    train([*shared.split(), *probes.split(), *words, f"out={folder}"])
    return load_run(folder)


@pytest.mark.parametrize(
    ("extra", "optim", "delta"),
    [
        (Extra(3.0, coordinates=M), "adagrad", 1e-8),
        (Extra(1.5, coordinates=M), "sgd", None),
        (Extra(2000.0, coordinates=M), "adagrad", 1e-12),
        (Extra(2000.0, 30.0, coordinates=M), "sgd", None),
    ],
)
def test_the_closed_form_agrees_with_training_and_probing_ten_thousand_real_coordinates(tmp_path, extra, optim, delta):
    words = [f"optim={optim}", "optim.lr=0.03", *([f"optim.eps={delta}"] if delta else [])]
    alone = trained(tmp_path / "alone", *words)
    first = alone.metrics.iloc[0].to_dict()
    springs = Springs.sized(extra, [first])
    sizes = [f"problem.{key}={getattr(springs, key)!r}" for key in ("count", "curvature", "start")]
    whole = trained(tmp_path / "whole", *words, *sizes)

    stored = {"rows": [], "diverged": False, "each_step": alone.each_step.to_dict("list")}
    for column, values in springs.run(stored, 0.03, delta)["each_step"].items():
        assert values == pytest.approx(whole.each_step[column].tolist(), rel=1e-6), column

    added, probed = springs.geometry(first, alone.summary["d"]), whole.metrics.iloc[0]
    assert added["grad/phi"] == pytest.approx(probed["grad/phi"], rel=1e-6)
    assert added["curvature/lambda_max"] == pytest.approx(probed["curvature/lambda_max"], rel=0.02)
    assert added["curvature/l1"] == pytest.approx(probed["curvature/l1"], rel=0.05)  # the search's own gap
    assert (added["grad/phi"] / added["curvature/phi_tilde"]) ** 0.5 == pytest.approx(probed["predict/r1"], rel=0.1)
    assert added["curvature/l1"] / added["curvature/linf"] == pytest.approx(extra.curvature)
    assert probed["grad/phi"] * whole.summary["d"] == pytest.approx(
        extra.gradient * first["grad/phi"] * alone.summary["d"], rel=1e-3
    )


def test_a_step_size_past_the_stiff_coordinates_limit_diverges():
    calm = {"step": list(range(201)), **{name: [1.0] * 201 for name in ("loss", "grad/l1", "grad/l2")}}
    network = {"rows": [], "diverged": False, "each_step": calm}
    springs = Springs(M, 1, 100.0, 1e-9)
    assert [springs.run(network, lr, None)["diverged"] for lr in (0.0199, 0.03, 1e6)] == [False, True, True]


def test_a_gradient_denser_than_the_coordinates_can_hold_is_refused():
    start = {"curvature/l1": 10, "curvature/linf": 1, "grad/l1": 10, "grad/l2": 1}
    with pytest.raises(InputError, match="needs more soft coordinates"):
        Springs.sized(Extra(500.0, 200.0, coordinates=M), [start])


@pytest.mark.parametrize("network", ["mlp", "cnn", "gpt"])
def test_the_placebo_changes_nothing_over_50_steps_in_float64(tmp_path, network):
    design = read_request(["study=dials", f"only=[{network},placebo]", "steps=50", "precision=float64"]).design
    runner = StudyRunner(StudyFolder(tmp_path), design.protocol, Machine())
    for plain, permuted in zip(*(condition.arms for condition in design.conditions), strict=True):
        assert permuted.settings.basis.name == "permuted"
        runs = [
            runner.run([replace(for_tuning(a.settings, design.protocol), lr=0.05)], [0])[0][0]
            for a in (plain, permuted)
        ]
        first, second = (np.array([[*row.values()] for row in run.each_step()]) for run in runs)
        assert first.shape == (51, 4)
        assert second == pytest.approx(first, rel=1e-6)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dials")
    (folder / "mine.yaml").write_text(STUDY)
    return load_study(main([f"study={folder / 'mine.yaml'}", f"out={folder / 'out'}", "launcher.workers=1"]))


def test_each_constructed_dial_moves_its_own_density_and_no_other(study):
    rows = study.conditions.query("rule == 'loss'")
    curvature, gradient, noise = (rows[rows["dial"] == name] for name in ("curvature", "gradient", "noise"))
    assert (curvature["curvature_phi"] * curvature["d"]).tolist() == pytest.approx([4096, 64, 2])
    assert gradient["grad_phi"].iloc[1] / gradient["grad_phi"].iloc[0] == pytest.approx(16, rel=1e-3)
    assert (noise["noise_phi"] * noise["d"]).tolist() == pytest.approx([256, 1])
    assert noise["kappa"].tolist() == pytest.approx([0.1, 0.1], rel=0.05)
    for own, others in (
        (curvature, ["grad_phi"]),
        (gradient, ["curvature_phi"]),
        (noise, ["grad_phi", "curvature_phi"]),
    ):
        assert (own[[*others, "d"]].max() / own[[*others, "d"]].min() < 1.01).all()
    assert curvature["r1"].iloc[2] / curvature["r1"].iloc[0] == pytest.approx(2048**0.5, rel=1e-3)
    assert curvature["predicted"].tolist() == pytest.approx(curvature["r1"].tolist())  # as always without noise
    assert not rows["judged"].any()


def test_sgd_is_tuned_for_the_whole_problem_and_delta_reaches_adagrad_alone(study):
    rows = study.conditions.query("rule == 'loss'").set_index("condition")
    start = study.geometry.set_index("condition").loc["net / curvature 2"]
    assert (
        rows.loc["net / curvature 2", "lr_baseline"]
        < 3 / start["curvature/linf"]
        < rows.loc["net / curvature 64", "lr_baseline"]
    )
    configs = {
        o: study.run(f).config["optim"]
        for o, f in study.outcomes.query("condition == 'net / small 2'")[["optimizer", "folder"]].to_numpy()
    }
    assert (configs["adagrad"]["eps"], "eps" in configs["sgd"]) == (1e-12, False)


def test_an_unfinished_dial_has_no_verdict(study, tmp_path):
    copy = StudyFolder(shutil.copytree(study.folder, tmp_path / "copy", ignore=shutil.ignore_patterns("runs")))
    last = next(each for each in study.manifest["conditions"] if each["name"] == "net / curvature 2")
    (copy.path / "arms" / f"{last['arms']['adagrad']['record']}.json").unlink()
    page = report.main([f"out={copy.path}"])
    assert page.exists()
    assert study.verdict["claims"].keys() - copy.verdict()["claims"].keys() == {"curvature"}


def test_extra_coordinates_refuse_a_noisy_gradient(tmp_path):
    (tmp_path / "mine.yaml").write_text(STUDY)
    with pytest.raises(InputError, match=r"In net / gradient 1.*without noise"):
        main(
            [
                f"study={tmp_path / 'mine.yaml'}",
                f"out={tmp_path / 'out'}",
                "only=gradient",
                "model.dropout=0.5",
                "launcher.workers=1",
            ]
        )


def test_conditions_that_share_runs_go_to_one_process(tmp_path):
    design = read_request(["study=dials", "only=[mlp,curvature,gradient,noise,placebo]"]).design
    assignments = local.missing(design, StudyRunner(StudyFolder(tmp_path), design.protocol, Machine()))
    assert [len(each.arms) // 2 for each in assignments] == [6 + 6 + 1, *[1] * (5 + 1)]
    assert [len(each.split(design.protocol)) for each in assignments[:2]] == [1, 2]


def written(folder, **keys):
    """The word that names STUDY with these keys replaced."""
    (folder / "mine.yaml").write_text(yaml.safe_dump(yaml.safe_load(STUDY) | keys, sort_keys=False))
    return f"study={folder / 'mine.yaml'}"


def conditions_of(folder, *words, **keys):
    return read_request([written(folder, **keys), *words]).design.conditions


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"dials": {"mine": "basis=plain,PLAIN"}}, "mine plain and net / mine PLAIN are the same condition"),
        ({"dials": {"mine": "extra.curvature=2,4,2.0"}}, "mine 2 and net / mine 2.0 are the same condition"),
        ({"dials": {"mine": "noise.coordinates=1,2"}}, "that the dial's key has an effect"),
        ({"workloads": {"net": "steps=3,4"}, "dials": {"mine": "steps=5,6"}}, "sets steps, which the workload sweeps"),
        ({"dials": {"mine": "extra.curvature=2,4 probes.curvature=false"}}, "need probes.gradient and probes.curv"),
        ({"dials": {"mine": "data.validation=0.2,0"}, "rules": ["validation"]}, "positive for the validation rule"),
        ({"pairs": {"sgd": "SGD"}}, "two different optimizers"),
        ({"datasets": {"one": ["net"], "other": ["net"]}}, "no workload in common"),
    ],
)
def test_a_study_that_would_mislead_is_refused_before_it_trains(tmp_path, keys, message):
    with pytest.raises(InputError, match=message):
        conditions_of(tmp_path, **keys)


def test_a_local_copy_goes_to_the_dose_that_has_its_dataset(tmp_path):
    keys = {"workloads": {"net": "model=mlp data=mnist"}, "dials": {"mine": "data=mnist,fashion_mnist,cifar10"}}
    conditions = conditions_of(tmp_path, **keys, paths={"mnist": "/digits", "cifar10": "/photos"})
    assert [each.arms[0].settings.data.options["path"] for each in conditions] == ["/digits", None, "/photos"]


def test_the_command_line_replaces_a_dials_key_but_not_its_doses(tmp_path):
    conditions = conditions_of(tmp_path, "only=noise", "noise.kappa=0.5", "noise.coordinates=7")
    noises = [each.arms[0].settings.noise for each in conditions]
    assert [(noise.kappa, noise.coordinates) for noise in noises] == [(0.5, 256), (0.5, 1)]


def test_each_dimension_is_a_network_of_its_own_on_a_dial(tmp_path):
    keys = {"workloads": {"net": "model=quadratic data=noise data.dimension=4,8"}, "dials": {"mine": "steps=5,6"}}
    names = [each.workload for each in conditions_of(tmp_path, **keys)]
    assert names == ["net data.dimension=4"] * 2 + ["net data.dimension=8"] * 2


def test_no_arm_is_reused_when_the_probes_that_size_its_extra_coordinates_change(tmp_path):
    designs = [read_request([written(tmp_path), f"probes.curvature_examples={n}"]).design for n in (8, 32)]
    first, second = (record_name(each.conditions[0].arms[1], each.protocol, path=False) for each in designs)
    assert first != second


def test_dials_compare_sgd_with_adagrad_whatever_the_baseline(tmp_path):
    optimizers = {name: f"optim={name} tune=false" for name in ("sgd", "adagrad")}
    word = written(tmp_path, dials={"curvature": "extra.curvature=4096,512"}, optimizers=optimizers)
    usual, turned = (
        load_study(main([word, f"baseline={name}", f"out={tmp_path / 'out'}", "launcher.workers=1"]))
        for name in optimizers
    )
    assert usual.dials["slope"].notna().tolist() == [True] * 8
    assert turned.dials.equals(usual.dials)
