"""Equal budgets: the search, what it counts, and a study that outlives a failing optimizer."""

import itertools
import json
import math
import shutil
import sys

import numpy as np
import pytest
import torch

from bench import command
from bench.errors import FolderError, InputError, UnfinishedError
from bench.experiment import search, tuning
from bench.experiment.design import Protocol, Range
from bench.experiment.tuning import Trial
from bench.results import files, load_study
from bench.study import main, read_request

NET = """
workloads:
  net: model=mlp model.hidden=[6] data.subset=64 data.test_subset=32 steps=12 batch_size=8 probes=off probes.count=2
seeds: {tune: 1, confirm: 1, compare: 2}
gradient_rule: false
"""
STUDY = f"""{NET}
tuning: {{budget: 6}}
optimizers:
  sgd: optim=sgd optim.lr=tag(log,interval(0.01,1e30))
  adam: optim=adam optim.betas=[interval(0.5, 0.95),0.99] warmup=interval(1,4)
  heavy: optim=custom optim._target_=torch.optim.SGD optim.lr=0.1
    optim.momentum=interval(0.1,0.9) optim.nesterov=true,false
"""
# One step of gradient descent on ½·(2u² + ½v²) from (1, 1) leaves a loss of (1 − 2η)² + ¼·(1 − η/2)².
BOWL = """
import torch
from bench.problem import Problem

class Bowl(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.point = torch.nn.Parameter(torch.ones(2))

    def forward(self, curvatures):
        return (curvatures * self.point**2).sum(-1) / 2

def build():
    return Problem(Bowl(), (torch.tensor([[2.0, 0.5]] * 4),), lambda model, batch: model(batch[0]).mean())

class Two(torch.optim.Optimizer):
    def __init__(self, params, lr=0.1, other=0.1, every: int = 1):
        super().__init__(params, {"lr": lr, "other": other})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        (p,) = group["params"]
        p[0] -= group["lr"] * p.grad[0]
        p[1] -= group["other"] * p.grad[1]
"""
BROKEN = """
import torch

class Breaks(torch.optim.SGD):
    def __init__(self, params, lr=0.1, at=5):
        super().__init__(params, lr)
        self.left = at + 0 // (at + 1)  # at -1, it cannot even be built

    def step(self):
        self.left -= 1
        if self.left < 0:
            raise ArithmeticError("the matrix\\nis singular")
        super().step()
"""


def run(folder, text, *words):
    (folder / "mine.yaml").write_text(text)
    return load_study(main([f"study={folder / 'mine.yaml'}", f"out={folder / 'out'}", "launcher.workers=1", *words]))


def design_of(folder, text, *words):
    (folder / "mine.yaml").write_text(text)
    return read_request([f"study={folder / 'mine.yaml'}", *words]).design


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in folder.glob("runs/*/*/summary.json")}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return run(tmp_path_factory.mktemp("budget"), STUDY)


@pytest.fixture
def copy(study, tmp_path):
    return shutil.copytree(study.folder, tmp_path / "out")


def test_every_optimizer_gets_exactly_its_budget_on_disk_even_where_most_trials_diverge(study):
    runs = [study.run(path.parent) for path in stamps(study.folder)]
    for name in ("sgd", "adam", "custom"):
        own = [r.config for r in runs if r.config["choices"]["optim"] == name and r.config["probes"]["save"] == "none"]
        assert sorted(config["seed"] for config in own) == [0, 1] + [1000] * 6 + [1001] * 3
        assert len({json.dumps([c["optim"], c["warmup"]]) for c in own if c["seed"] == 1000}) == 6
    assert study.tuning.query("optimizer == 'sgd'")["diverged"].astype(bool).sum() > 3
    assert study.ranking[["trials", "tuning_runs"]].to_numpy().tolist() == [[6, 9]] * 3
    assert study.verdict["equal_budgets"]


def test_a_trial_is_the_run_that_its_words_give_and_trains_in_a_cohort(study, train):
    trial = study.tuning.query("optimizer == 'adam' and not confirmed").iloc[-1]
    words = "model=mlp model.hidden=[6] data.subset=64 steps=12 batch_size=8 probes=off seed=1000 optim=adam"
    alone = train(f"{words} optim.lr={trial['lr']} {trial['variant']}")
    assert alone.config["optim"]["betas"][0] != 0.9
    assert trial["loss"] == pytest.approx(alone.metrics["loss"].iloc[-1], rel=1e-5)
    plans = [json.loads(path.read_text()) for path in study.folder.glob("runs/*-adam-*/*-seed1000/plan.json")]
    assert [len(plan["members"]) for plan in plans] == [6] * 6


def test_a_larger_budget_runs_only_the_new_trials(study, copy):
    before, grown = stamps(copy), run(copy.parent, STUDY, "tuning.budget=8")
    assert before.items() < stamps(copy).items()
    new = [path for path in stamps(copy).keys() - before.keys() if path.parent.name.endswith("seed1000")]
    assert sum(grown.run(path.parent).config["probes"]["save"] == "none" for path in new) == 3 * 2
    columns = ["optimizer", "variant", "lr", "first_loss"]
    assert grown.tuning.query("number <= 6")[columns].reset_index(drop=True).equals(study.tuning[columns])


def test_overwrite_also_discards_the_trials_of_a_larger_budget(study, copy):
    before = stamps(copy)
    run(copy.parent, STUDY, "tuning.budget=2", "overwrite=true")
    assert not before.items() & stamps(copy).items()


def test_one_more_line_trains_only_that_optimizer(copy):
    before, grown = stamps(copy), run(copy.parent, STUDY, "optimizers.Mine=optim=rmsprop optim.alpha=0.9,0.99")
    assert before.items() < stamps(copy).items()
    assert all("-rmsprop-" in path.parts[-3] for path in stamps(copy).keys() - before.keys())
    assert grown.ranking.set_index("optimizer")["trials"].to_dict() == dict.fromkeys(
        ["sgd", "adam", "heavy", "Mine"], 6
    )


def test_a_strangers_version_is_recorded(study):
    arms = study.manifest["conditions"][0]["arms"]
    records = {name: json.loads((study.folder / "arms" / f"{arms[name]['record']}.json").read_text()) for name in arms}
    assert records["heavy"]["packages"] == {"torch": torch.__version__.partition("+")[0]}
    assert records["adam"]["packages"] == {}


def test_the_search_finds_a_known_optimum_and_flags_one_beyond_its_range(tmp_path, plugin):
    plugin("bowl", BOWL)
    found = run(
        tmp_path,
        """
workloads: {bowl: problem=custom problem._target_=bowl.build steps=1 batch_size=full probes=off precision=float64}
optimizers:
  sgd: optim=sgd optim.lr=interval(0.01,1)
  short: optim=sgd optim.lr=interval(0.01,0.3)
  two: optim=custom optim._target_=bowl.Two optim.lr=interval(0.01,1) optim.other=interval(0.1,4)
tuning: {budget: 64}
seeds: {tune: 1, confirm: 0, compare: 2}
gradient_rule: false
""",
    )
    chosen = found.results.set_index("optimizer")
    assert chosen.loc["sgd", "lr"] == pytest.approx(4.25 / 8.125, abs=1 / 64)
    assert chosen.loc["two", "lr"] == pytest.approx(0.5, abs=1 / 8)
    assert float(chosen.loc["two", "variant"].removeprefix("optim.other=")) == pytest.approx(2, abs=4 / 8)
    assert chosen["edges"].fillna("").to_dict() == {"sgd": "", "short": "optim.lr high", "two": ""}
    # The expected best of n settings drawn uniformly from the range: ∫ f(η)·n·(share of the range that is worse)ⁿ⁻¹.
    rates = np.linspace(0.01, 1, 100_001)
    losses, worse = np.sort((1 - 2 * rates) ** 2 + (1 - rates / 2) ** 2 / 4), np.linspace(1, 0, len(rates))
    curve = found.budget.query("optimizer == 'sgd'").set_index("budget")["expected"]
    for count in (1, 2, 4, 16, 64):
        assert curve[count] == pytest.approx((losses * count * worse ** (count - 1)).mean(), rel=0.03)


@pytest.mark.parametrize("seed", [1000, 2000])
def test_each_coordinate_of_the_sequence_is_spread_evenly(seed):
    points = np.array(list(itertools.islice(search.sequence(6, seed), 16)))
    assert (np.sort(points * 16 // 1, axis=0) == np.arange(16)[:, None]).all()
    assert len({(int(4 * x), int(4 * y)) for x, y in points[:, :2]}) == 16


@pytest.mark.parametrize("own", [Range(0.999, 0.9999), Range(-3, 2), Range(1e-8, 1e3, True), Range(0.9, 0.91, True)])
def test_a_rounded_value_stays_in_its_place(own):
    scale = np.log if own.log else np.array
    places = np.linspace(0, 1, 101)
    values = np.array([own.at(place) for place in places])
    assert own.low <= values.min() <= values.max() <= own.high
    assert (scale(values) - scale(own.low)) / (scale(own.high) - scale(own.low)) == pytest.approx(places, abs=1e-3)


def test_whole_numbers_and_short_lists_are_never_tried_twice(tmp_path, plugin):
    plugin("bowl", BOWL)
    lines = """
optimizers:
  annotated: optim=custom optim._target_=bowl.Two optim.lr=0.1 optim.every=interval(1,3)
  listed: optim=momentum optim.lr=0.1,0.2 optim.momentum=0.5,0.9
  many: optim=sgd optim.lr=range(1,30)
tuning: {budget: 8}"""
    design = design_of(tmp_path, NET + lines)
    whole, listed, many = (search.draws(arm, design.protocol) for arm in design.conditions[0].arms)
    assert sorted(draw.variant for draw in whole) == [f"optim.every={n}" for n in (1, 2, 3)]
    assert (len(listed), len({draw.settings.lr for draw in many})) == (4, 8)


def test_a_dry_run_times_a_setting_that_the_search_draws(tmp_path, plugin, capsys):
    plugin("bowl", BOWL.replace("super().__init__(params, {", "range(every), super().__init__(params, {"))
    text = """
workloads: {bowl: problem=custom problem._target_=bowl.build steps=1 batch_size=full probes=off}
optimizers: {sgd: optim=sgd, two: 'optim=custom optim._target_=bowl.Two optim.every=interval(1,9)'}
tuning: {budget: 8}"""
    (tmp_path / "mine.yaml").write_text(text)
    main([f"study={tmp_path / 'mine.yaml'}", "dry_run=true"])
    assert f"({2 * (8 * 2 + 6 * 2)} to tune" in capsys.readouterr().out


def test_the_last_of_listed_step_sizes_is_an_edge_beside_a_range(tmp_path):
    line = "optim=sgd optim.lr=0.001,0.1 optim.weight_decay=interval(1e-9,2e-9)"
    found = run(tmp_path, f"{NET}tuning: {{budget: 4}}\noptimizers:\n  a: optim=sgd tune=false\n  b: {line}")
    assert "optim.lr high" in found.results.set_index("optimizer").loc["b", "edges"]


def test_a_key_that_an_optimizer_swallows_gets_a_warning(settings_of):
    from bench.engine.assembly import build_task
    from bench.engine.remarks import notes_on

    def notes(words):
        task = build_task(settings_of(f"model=linear optim=custom optim._target_=pytorch_optimizer.{words}"))
        return notes_on(task)[len(task.notes) :]

    (note,) = notes("SOAP optim.weight_decy=0.1")
    assert note.endswith("seems not to read optim.weight_decy. Did you mean weight_decay?")
    assert notes("SophiaH optim.momentum=0.9")
    assert not notes("Lion optim.cautious=true")
    assert not notes("SAM optim.base_optimizer=torch.optim.SGD optim.momentum=0.9")


def test_a_budget_confirms_as_many_whether_or_not_the_rules_agree_or_the_leaders_fail():
    protocol = Protocol((1000,), (0, 1), confirming_seeds=(1001,), budget=10)

    def confirmed(gradient, safe=math.inf):
        def attempt(points, seeds):
            return [Trial("", lr, int(lr > safe and len(seeds) > 1), -lr, 1, gradient * lr) for _, lr in points]

        return tuning.confirmed(attempt([("", lr) for lr in range(1, 11)], [1000]), protocol, attempt)

    assert [trial.lr for trial in confirmed(-1) if trial.confirmed] == [5, 6, 7, 8, 9, 10]
    assert [trial.lr for trial in confirmed(1) if trial.confirmed] == [1, 2, 3, 8, 9, 10]
    assert sum(trial.confirmed for trial in confirmed(-1, safe=4)) == 6
    assert tuning.choose(confirmed(-1, safe=4), "loss", 0.9).lr == 4


def test_the_validation_rule_tunes_on_the_studys_metric(tmp_path):
    text = NET + "optimizers: {sgd: optim=sgd, adam: optim=adam}\ntuning: {budget: 8}\nrules: [validation]\n"
    found = run(tmp_path, text + "metric: accuracy\nloss_rule: false", "seeds.confirm=0")
    for optimizer, trials in found.tuning.query("diverged == 0").groupby("optimizer"):
        stored = [found.run(path) for path in found.folder.glob(f"runs/*-{optimizer}-*/*-seed1000")]
        ends = {r.config["optim"]["lr"]: r.metrics.iloc[-1] for r in stored if r.summary["status"] == "finished"}
        best = max(ends, key=lambda lr: (ends[lr]["validation/accuracy"], -ends[lr]["validation/loss"]))
        assert trials.query("chosen_by == 'validation'")["lr"].tolist() == [best]
    assert found.curves["test/accuracy"].notna().all()


def test_scores_on_the_data_that_tuned_them_get_a_warning(plugin, settings_of, capsys):
    from bench.engine.refusal import check_scores

    plugin("no_test", BOWL.replace(".mean())", ".mean(), validation=(torch.ones(2, 2),))"))
    check_scores(settings_of("problem=custom problem._target_=no_test.build batch_size=full"), True, "loss")
    assert "no_test.build has no test set" in capsys.readouterr().err


def test_a_problem_without_a_validation_set_is_told_how_to_give_one(plugin, settings_of):
    from bench.engine.refusal import check_scores

    plugin("no_validation", BOWL)
    with pytest.raises(InputError, match=r"no_validation\.build gives none\. Pass validation="):
        check_scores(settings_of("problem=custom problem._target_=no_validation.build batch_size=full"), True, "loss")


def test_a_sweep_of_the_batch_size_can_hold_the_examples_fixed(tmp_path, settings_of):
    text = "shared: steps=7\nworkloads: {net: 'examples=1000 batch_size=10,64', other: model=mlp}"
    conditions = design_of(tmp_path, text).conditions
    assert [(c.arms[0].settings.steps, c.swept) for c in conditions] == [
        (100, {"batch_size": 10}),
        (16, {"batch_size": 64}),
        (7, {}),
    ]
    assert {c.arms[0].settings.steps for c in design_of(tmp_path, text, "steps=3").conditions} == {3}
    assert settings_of("examples=64 batch_size=8") == settings_of("steps=8 batch_size=8")


@pytest.mark.parametrize(("at", "baseline"), [(-1, "sgd"), (0, "sgd"), (5, "sgd"), (5, "broken")])
def test_a_failing_optimizer_is_reported_and_the_others_finish(tmp_path, plugin, monkeypatch, capsys, at, baseline):
    plugin("broken", BROKEN)
    (tmp_path / "mine.yaml").write_text(
        f"{NET}tuning: {{budget: 2}}\nbaseline: {baseline}\noptimizers:\n  sgd: optim=sgd\n"
        f"  broken: optim=custom optim._target_=broken.Breaks optim.at={at}\n  adam: optim=adam"
    )
    words = [f"study={tmp_path / 'mine.yaml'}", f"out={tmp_path / 'out'}", "launcher.workers=1"]
    monkeypatch.setattr(sys, "argv", ["study", *words])
    monkeypatch.setattr(command.signals, "install", lambda: None)
    with pytest.raises(SystemExit, match="1"):
        command.run(main)
    error = "ZeroDivisionError: " if at < 0 else "ArithmeticError: the matrix is singular"
    assert f"broken failed: {error}" in capsys.readouterr().err
    found = load_study(tmp_path / "out")
    assert found.results.set_index("optimizer")["status"].to_dict() == {
        "sgd": "finished",
        "broken": "failed",
        "adam": "finished",
    }
    assert error in (tmp_path / "out" / "report.html").read_text(encoding="utf-8")
    before = stamps(tmp_path / "out")
    with pytest.raises(UnfinishedError):
        main(words)
    plugin("broken", BROKEN.replace("self.left < 0", "False").replace("0 // ", ""))
    assert not load_study(main(words)).verdict["failed"]
    assert before.items() < stamps(tmp_path / "out").items()


def test_a_full_disk_an_interrupt_or_a_broken_probe_is_not_an_optimizers_failure(tmp_path, plugin, monkeypatch):
    def rename(source, target):
        if target.name == "summary.json":
            raise OSError(28, "No space left on device")
        source.replace(target)

    text = f"{NET}optimizers:\n  sgd: optim=sgd tune=false\n  own: optim=custom optim._target_=broken.Breaks tune=false"
    plugin("broken", BROKEN.replace("ArithmeticError", "KeyboardInterrupt"))
    plugin("probe", "def late(at):\n    return {'one': 1 // (at.step - 12)}")
    with monkeypatch.context() as patched:
        patched.setattr(files, "_rename", rename)
        with pytest.raises(FolderError, match="No space left"):
            run(tmp_path, text)
    with pytest.raises((ZeroDivisionError, InputError), match="by zero"):
        run(tmp_path, text, "probes.extra.mine._target_=probe.late")
    with pytest.raises((KeyboardInterrupt, SystemExit)):
        run(tmp_path, text)
    assert not list(tmp_path.glob("out/arms/*.failed.json"))


def test_an_optimizer_that_needs_a_call_from_the_loop_is_not_run_as_another_algorithm(plugin, train):
    plugin(
        "sophias",
        """
        import torch

        class Needy(torch.optim.SGD):
            @torch.no_grad()
            def update_hessian(self): ...

        class Whole(Needy):
            @torch.no_grad()
            def step(self):
                self.update_hessian()
                super().step()
        """,
    )
    words = "model=linear steps=1 probes=off optim=custom optim._target_=sophias."
    with pytest.raises(InputError, match="leaves update_hessian to the training loop"):
        train(f"{words}Needy")
    assert train(f"{words}Whole").summary["status"] == "finished"


def test_lines_are_added_to_and_removed_from_an_extended_study(tmp_path):
    text = "extends: leaderboard\noptimizers.My Adam: optim=adam optim.eps=1e-4\noptimizers.soap: null"
    text += "\nworkloads.cifar_vit: null"
    names = [arm.optimizer for arm in design_of(tmp_path, text, "only=fashion_mlp").conditions[0].arms]
    assert (len(names), names[-1], "SOAP" in names) == (13, "My Adam", False)


@pytest.mark.parametrize(
    ("words", "count"),
    [("model=mlp", 1), ("model=cnn model.hidden=[8]", 2), ("model=gpt model.tied=true data=pydoc", 8)],
)
def test_muon_spares_the_first_layer_and_the_head_alone(settings_of, words, count):
    from bench.engine.assembly import build_task

    task = build_task(settings_of(f"{words} optim=custom optim._target_=bench.builtin.muon.build"))
    assert [len(group["params"]) for group in task.optimizer.param_groups if group["use_muon"]] == [count]


def test_muon_orthogonalises_hidden_matrices_and_leaves_the_rest_to_adamw(settings_of):
    from bench.engine.assembly import build_task

    words = "model=gpt model.layers=1 data=pydoc optim=custom optim._target_=bench.builtin.muon.build optim.lr=0.01"
    task = build_task(settings_of(words))
    before = {name: weight.detach().clone() for name, weight in task.weights.items()}
    task.advance(1)
    steps = {name: (weight.detach() - before[name]) / 0.01 for name, weight in task.weights.items()}
    for name in ("transformer.positions", "head.weight", "transformer.norm.weight"):  # Adam's first step is a sign
        assert steps[name].abs().median() == pytest.approx(1, abs=0.01)
    largest = torch.linalg.svdvals(steps["transformer.blocks.0.mlp_in.weight"])[:32] / (0.2 * math.sqrt(256))
    assert 0.6 < largest.min() <= largest.max() < 1.25


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("optimizers.a: optim=adam optim.lr=interval(0.1,1)", "needs tuning: {budget: N}"),
        ("tuning: {budget: 1}", "tuning.budget=1, but"),
        ("tuning: {budgets: 4}", "Did you mean tuning.budget"),
        ("tuning.budget: 4\noptimizers.a: optim=adam optim.lr=interval(1,0.1)", "must be finite and rise"),
        ("tuning.budget: 4\noptimizers.a: optim=adam optim.lr=tag(log,interval(0,1))", "from above 0"),
        ("tuning.budget: 4\noptimizers.a: optim=adam optim.lr=tag(lg,interval(1,2))", "the only tag is log"),
        ("tuning.budget: 4\noptimizers.a: optim=adam optim.lr=interval(-1,1)", "must be positive"),
        ("tuning.budget: 4\noptimizers.a: optim=adam optim.beta=interval(0,1)", "Did you mean optim.betas"),
        ("tuning.budget: 4\noptimizers.a: optim=adam optim.betas.0=interval(0.5,1.5)", "betas"),
        ("tuning.budget: 4\noptimizers.a: optim=adam optim.betas.2=interval(0,1)", "no item of a list"),
        ("tuning.budget: 4\noptimizers.a: optim=adam optim.betas=[choice(0,1),0.9]", "Cannot sweep"),
        ("tuning.budget: 4\noptimizers.a: optim=adam schedule=interval(0,1)", "takes no number"),
        ("tuning.budget: 4\nshared: clip=interval(1,2)", "Cannot sweep"),
        ("optimizers.a: optim=custom optim._target_=torch.optim.Adm", "Cannot load"),
        ("optimizers.a: optim=custom optim._target_=torch.optim.Adam optim.beta=0.9", "does not fit"),
        ("optimizers.adam: null", "names 'adam'"),
        ("metric: f1", "max:NAME or min:NAME"),
        ("metric: max:f1", "scores of model=mlp are: loss, accuracy"),
        ("metric: {nett: loss}", "Did you mean net"),
        ("dials: {c: 'clip=1,2'}\noptimizers.a: optim=adam clip=5", "varies clip, which the line of a sets"),
        ("loss_rule: false", "needs rules"),
        ("workloads.b: steps=4 examples=8", "Leave one of them out"),
        ("workloads.b: examples=8 batch_size=full", "a number beside examples"),
    ],
)
def test_a_bad_budget_is_refused_before_anything_trains(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        run(tmp_path, NET + text)
    assert not (tmp_path / "out").exists()
