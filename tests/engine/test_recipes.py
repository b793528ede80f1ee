"""Runs with numbers of their own in one cohort, and the count of gradient evaluations, against plain loops."""

import json
from dataclasses import dataclass

import pytest
import torch
from bench.builtin.optim.rule import Rule
from torch import nn

from bench.config.settings import Machine
from bench.engine import plan, stacking
from bench.engine.assembly import build_task
from bench.engine.execution import execute
from bench.engine.plan import Job
from bench.engine.recipe import kin
from bench.results.run_folder import RunFolder
from tests.engine.plain import seed_step

pytestmark = pytest.mark.filterwarnings("ignore")

STEPS = 20
WORDS = (
    f"steps={STEPS} batch_size=16 precision=float64 device=cpu probes=off probes.count=2 "
    "problem=custom problem._target_=tests.engine.test_any_optimizer.build"
)
SCHEDULES = [
    "schedule=cosine warmup=3 floor=0.1 clip=0.3 optim.lr=0.02",
    "schedule=cosine warmup=7 floor=0.5 clip=0.1 optim.lr=0.01",
    "schedule=cosine warmup=2 floor=0.2 clip=5 optim.lr=0.03 seed=1",
]
ADAM = ["betas=[0.8,0.9] weight_decay=0.1", "betas=[0.5,0.99] weight_decay=0.3", "betas=[0.8,0.7] weight_decay=0.02"]


@pytest.fixture
def together(settings_of, tmp_path):
    """Train the run of each line of words, and return their jobs."""

    def run(lines):
        jobs = [
            Job(settings_of(f"{WORDS} {line}"), RunFolder(tmp_path / str(n) / "run")) for n, line in enumerate(lines)
        ]
        execute(jobs, Machine(device="cpu"))
        return jobs

    return run


def lines_of(optim, numbers, schedules=SCHEDULES):
    prefix = "+optim." if "." in optim else "optim."
    choice = f"optim=custom optim._target_={optim}" if "." in optim else f"optim={optim}"
    own = (" ".join(prefix + word for word in words.split()) for words in numbers)
    return [f"{choice} {words} {schedule}" for words, schedule in zip(own, schedules, strict=True)]


def require_plain(job, kind):
    settings, task = job.settings, build_task(job.settings)
    options = {key: value for key, value in settings.optim.options.items() if key != "decay_on"}
    optimizer = kind(task.model.parameters(), lr=settings.lr, **options)
    for step, batch in enumerate(task.batches.between(0, STEPS)):
        optimizer.param_groups[0]["lr"] = settings.lr * settings.schedule.factor(step, STEPS)
        task.model.zero_grad()
        task.problem.loss(task.model, batch).backward()
        nn.utils.clip_grad_norm_(task.model.parameters(), settings.schedule.clip or torch.inf)
        optimizer.step()
    found = torch.load(job.folder.path / "checkpoint.pt")["model"]
    torch.testing.assert_close(found, dict(task.model.state_dict()), rtol=0, atol=1e-10)


@pytest.mark.parametrize(("vmap", "traced"), [(True, False), (True, True), (False, True)])
@pytest.mark.parametrize(
    ("optim", "kind", "numbers"),
    [
        ("adamw", torch.optim.AdamW, ADAM),
        ("adam", torch.optim.Adam, [f"{words} amsgrad=true maximize=true" for words in ADAM]),
        ("momentum", torch.optim.SGD, ["momentum=0.5 dampening=0.1", *["momentum=0.9 dampening=0.2"] * 2]),
        ("rmsprop", torch.optim.RMSprop, [f"alpha={x} momentum={1 - x} weight_decay={x / 9}" for x in (0.9, 0.5, 0.7)]),
        ("adagrad", torch.optim.Adagrad, [f"initial_accumulator_value={x} lr_decay={x / 3}" for x in (0.1, 0.2, 0.3)]),
        ("torch.optim.NAdam", torch.optim.NAdam, ADAM),
        ("torch.optim.AdamW", torch.optim.AdamW, ADAM),
    ],
)
def test_members_with_numbers_of_their_own_match_plain_loops(together, monkeypatch, optim, kind, numbers, vmap, traced):
    monkeypatch.setattr(plan, "CPU_VMAP_BYTES", 2**20 * vmap)
    monkeypatch.setattr(plan, "TRACE_STEPS", 0 if traced else 10**6)
    jobs = together([line.replace(" seed=1", "") for line in lines_of(optim, numbers)])
    for job in jobs:
        assert (len(job.folder.plan()["members"]), job.folder.summary()["route"]["training"]) == (3, "cohort")
        assert job.folder.summary()["gradient_evaluations"] == STEPS
        assert job.folder.summary()["route"]["why"] == [] or kind is torch.optim.NAdam
        assert "gradient_evaluations" not in job.folder.rows()[-1]
        require_plain(job, kind)


@pytest.mark.parametrize("decay_on", ["all", "matrices"])
def test_fused_kernels_match_the_rule_in_float32(together, decay_on):
    """Under vmap, and large enough for them. They have one weight decay for all coordinates."""
    words = f"+problem.width=1000 precision=float32 steps=200 optim.decay_on={decay_on}"
    jobs = together([f"{line} {words}" for line in lines_of("adamw", ADAM[:2], ["optim.lr=0.0003"] * 2)])
    assert jobs[1].folder.plan()["backend"].items() >= {"vectorised": True, "rewritten": True}.items()
    task = build_task(jobs[1].settings)
    task.advance(200)
    found = torch.load(jobs[1].folder.path / "checkpoint.pt")["model"]
    torch.testing.assert_close(found, dict(task.model.state_dict()), rtol=0, atol=2e-5)


class Capped(torch.optim.Optimizer):
    def __init__(self, params, lr, cap, gain):
        super().__init__(params, {"lr": lr, "cap": cap, "gain": gain})

    def step(self):
        group = self.param_groups[0]
        for p in group["params"]:
            p.data -= group["lr"] * (group["gain"] * p.grad).clamp(-group["cap"], group["cap"])


@pytest.mark.parametrize("missed", [None, "cap", "gain"])
def test_a_number_that_the_stacking_misses_is_noticed(together, monkeypatch, missed):
    """Each member differs from the first in one number, so no single witness would do."""
    merge = stacking.merge

    def forgetful(each, *arguments):
        before, merged = dict(each[0][0].param_groups[0]), merge(each, *arguments)
        each[0][0].param_groups[0].update({missed: before[missed]} if missed else {})
        return merged

    monkeypatch.setattr(stacking, "merge", forgetful)
    monkeypatch.setattr(plan, "TRIAL_STEPS", 0)  # the trial checks every member
    numbers = ["cap=0.1 gain=1.0", "cap=0.01 gain=1.0", "cap=0.1 gain=2.0"]
    for job in together(lines_of(f"{__name__}.Capped", numbers, ["optim.lr=0.1"] * 3)):
        assert job.folder.summary()["route"]["update"] == ("separate" if missed else "stacked")
        require_plain(job, Capped)


class Gated(Capped):
    def step(self):
        self.count, group = getattr(self, "count", 0) + 1, self.param_groups[0]
        if self.count * group["gain"] < 30:
            super().step()


@pytest.mark.parametrize(("gain", "update"), [(1.2, "stacked"), (3.0, "separate")])
def test_members_are_stacked_only_if_they_take_the_same_branches(together, gain, update):
    numbers = [f"cap=0.1 gain={each}" for each in (1.0, 1.1, gain)]
    for job in together(lines_of(f"{__name__}.Gated", numbers, ["optim.lr=0.1"] * 3)):
        assert job.folder.summary()["route"]["update"] == update
        require_plain(job, Gated)


@dataclass(frozen=True, kw_only=True)
class Branching(Rule):
    power: float = 1.0

    def direction(self, grad, state):
        return grad.sign() * grad.abs() ** self.power if self.power < 1 else grad / self.power


def test_a_users_rule_may_branch_on_its_numbers(together):
    powers = (0.5, 2.0, 0.7)
    jobs = together(lines_of(f"{__name__}.Branching", [f"power={x}" for x in powers], ["optim.lr=0.1"] * 3))
    for job in jobs:
        assert len(job.folder.plan()["members"]) == 3
        require_plain(job, lambda parameters, lr, power: Branching(power=power).optimizer(parameters, lr))


def test_runs_are_kin_unless_they_differ_in_more_than_numbers(settings_of):
    def of(words):
        return kin(settings_of(f"optim=adamw schedule=cosine warmup=5 floor=0.1 clip=1 {words}"))

    assert of("") == of("seed=1 optim.lr=3 optim.betas=[0.5,0.6] optim.weight_decay=0.3 warmup=9 floor=0.2 clip=2")
    apart = ["", "optim.weight_decay=0.0", "optim.amsgrad=true", "clip=null", "warmup=0", "steps=7", "optim=adam"]
    assert len(set(map(of, apart))) == len(apart)


def test_a_plan_names_what_differs_and_one_member_brings_the_others_along(together, monkeypatch, tmp_path):
    lines = lines_of("adamw", ADAM)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):  # noqa: PT012
        patch.setattr("bench.engine.execution.train", lambda *_: 1 / 0)
        together(lines)
    first, second = json.loads((tmp_path / "0/run/plan.json").read_text())["members"]
    keys = {"optim.betas": [0.5, 0.99], "optim.weight_decay": 0.3, "warmup": 7, "floor": 0.5, "clip": 0.1}
    assert (first, second) == ([".", 0, 0.02], ["../../1/run", 0, 0.01, keys])
    together(lines[:1])
    assert RunFolder(tmp_path / "1/run").done
    for job in together(lines):
        require_plain(job, torch.optim.AdamW)


@pytest.mark.parametrize(
    ("target", "options", "basis"),
    [
        ("torch.optim.LBFGS", {"max_iter": 3, "line_search_fn": "strong_wolfe"}, "plain"),
        ("pytorch_optimizer.SAM", {"base_optimizer": torch.optim.SGD}, "plain"),
        ("pytorch_optimizer.SophiaH", {"update_period": 3}, "plain"),
        ("pytorch_optimizer.AdaHessian", {"num_samples": 2}, "plain"),
        ("pytorch_optimizer.AdaHessian", {"num_samples": 2}, "rotated"),
    ],
)
def test_gradient_evaluations_are_the_backward_passes_of_a_plain_loop(together, monkeypatch, target, options, basis):
    package, _, name = target.rpartition(".")
    kind, graph = getattr(pytest.importorskip(package), name), name in ("SophiaH", "AdaHessian")
    words = " ".join(f"+optim.{k}={'torch.optim.SGD' if callable(v) else v}" for k, v in options.items())
    (job,) = together([f"optim=custom optim._target_={target} optim.lr=0.01 {words} basis={basis}"])

    task, passes, counts = build_task(job.settings), [], [0]
    optimizer, engine = kind(task.model.parameters(), lr=0.01, **options), torch.autograd._engine_run_backward
    monkeypatch.setattr(torch.autograd, "_engine_run_backward", lambda *a, **k: passes.append(1) or engine(*a, **k))
    for step, batch in enumerate(task.batches.between(0, STEPS)):

        def closure(batch=batch):
            task.model.zero_grad()
            with torch.enable_grad():
                (loss := task.problem.loss(task.model, batch)).backward(create_graph=graph)
            return loss

        if name != "LBFGS":
            closure()
        seed_step(0, step, 4)
        optimizer.step(None if graph else closure)
        counts.append(len(passes))
    assert job.folder.summary()["gradient_evaluations"] == counts[-1] > STEPS
    assert [row["gradient_evaluations"] for row in job.folder.rows()] == counts[:: STEPS // 2]
