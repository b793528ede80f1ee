"""Other people's optimizers, unmodified, in a sweep of step sizes and against a plain loop.

BENCH_ALL_OPTIMIZERS=1 runs every one of torch.optim, pytorch_optimizer, prodigyopt and schedulefree.
"""

import contextlib
import importlib
import inspect
import os
import random
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from bench.builtin.optim.rule import Rule
from torch import nn

from bench.config.settings import Machine
from bench.engine import plan, stacking
from bench.engine.assembly import build_task
from bench.engine.optimizers import usual_lr
from bench.launchers import estimate
from bench.probes.fast.threads import using_threads
from bench.probes.isolation import CPU
from bench.problem import Problem
from tests.engine.plain import plain_loop, seed_step

pytestmark = pytest.mark.filterwarnings("ignore")

STEPS = 50
WORDS = (
    f"steps={STEPS} batch_size=16 precision=float64 device=cpu probes=off probes.count=1 "
    f"problem=custom problem._target_={__name__}.build optim=custom"
)
SAMPLE = {
    "torch.optim.NAdam": "stacked",
    "torch.optim.Adagrad": "stacked",
    "torch.optim.Adafactor": "separate",
    "torch.optim.LBFGS": "alone",
    "pytorch_optimizer.Lion": "stacked",
    "pytorch_optimizer.AdaHessian": "alone",
    "pytorch_optimizer.SophiaH": "alone",
    "pytorch_optimizer.SPlus": "stacked",
    "prodigyopt.Prodigy": "separate",
    "schedulefree.AdamWScheduleFree": "stacked",
}
MATRICES_ONLY = ("torch.optim.Muon", "pytorch_optimizer.SpectralSphere")
# Those of pytorch_optimizer that need more than parameters and a step size.
ARGUMENTS = {
    **{name: {"base_optimizer": torch.optim.SGD} for name in ("SAM", "FriendlySAM", "LookSAM")},
    "BSAM": {"num_data": 64},
    "Ranger21": {"num_iterations": STEPS},
}
WRAPPERS = ("Lookahead", "OrthoGrad", "ScheduleFreeWrapper", "TRAC")
GROUPED = ("AdaGO", "AdaMuon", "Muon", "MuonClip", "NorMuon")


def assembled(named, lr=0.01, name=""):
    kind, parameters = getattr(importlib.import_module("pytorch_optimizer"), name), [p for _, p in named]
    if name in WRAPPERS:
        return kind(torch.optim.SGD(parameters, lr))
    if name in GROUPED:
        parameters = [{"params": [p for p in parameters if p.dim() == axes], "use_muon": axes == 2} for axes in (1, 2)]
    return kind(parameters, lr=lr, **ARGUMENTS.get(name, {}))


def build(bias=True, width=6):
    inputs, targets = torch.randn(64, 5), torch.randint(3, (64,))
    model = nn.Sequential(nn.Linear(5, width, bias), nn.Tanh(), nn.Linear(width, 3, bias))
    return Problem(model, (inputs, targets), lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]))


def every_optimizer():
    for package in ("torch.optim", "pytorch_optimizer", "prodigyopt", "schedulefree"):
        for name, kind in sorted(vars(importlib.import_module(package)).items()):
            if inspect.isclass(kind) and issubclass(kind, torch.optim.Optimizer) and kind is not torch.optim.Optimizer:
                yield f"{package}.{name}"


def alone(settings, make, **options):
    task = build_task(settings)
    optimizers = make(task.model.parameters(), **({"lr": settings.lr} if settings.lr else {}))
    return plain_loop(task.model, task.problem.loss, task.batches.between(0, settings.steps), optimizers, **options)


def way_of(route):
    return route["update"] if route["training"] == "cohort" else "alone"


@pytest.mark.parametrize("target", list(every_optimizer()) if os.environ.get("BENCH_ALL_OPTIMIZERS") else SAMPLE)
def test_a_librarys_optimizer_matches_a_plain_loop(sweep, settings_of, record_property, target):
    package, _, name = target.rpartition(".")
    kind = getattr(pytest.importorskip(package), name)
    words = f"{WORDS} optim._target_={target} +problem.bias={target not in MATRICES_ONLY}"
    if package == "pytorch_optimizer" and name in (*ARGUMENTS, *WRAPPERS, *GROUPED):
        words += f" optim._target_={__name__}.assembled +optim.name={name}"
        kind = lambda parameters, lr: assembled(enumerate(parameters), lr, name)  # noqa: E731
    settings = settings_of(words)
    usual = usual_lr(settings.optim)
    rates = [usual / 4, usual / 2, usual] if usual else [None]
    for options in ({}, {"closure": True}, {"create_graph": True}):
        try:
            expected = [alone(replace(settings, lr=lr), kind, **options) for lr in rates]
            break
        except Exception as error:
            failure = error
    else:
        assert target not in SAMPLE
        pytest.skip(f"a plain loop cannot run it: {failure!r}"[:150])
    runs = sweep(words, rates)
    record_property("route", way_of(runs[0].summary["route"]))
    record_property("why", runs[0].summary["route"]["why"])
    assert way_of(runs[0].summary["route"]) == SAMPLE.get(target, way_of(runs[0].summary["route"]))
    for run, weights in zip(runs, expected, strict=True):
        if run.summary["status"] == "diverged":  # it keeps no weights, and the plain loop must have diverged too
            task = build_task(settings)
            start = task.problem.loss(task.model, task.problem.train)
            task.model.load_state_dict(weights)
            assert not task.problem.loss(task.model, task.problem.train) <= 10 * start
        else:
            torch.testing.assert_close(run.weights, weights, rtol=1e-6, atol=1e-6)


class Late(torch.optim.Optimizer):
    """SGD for 30 steps, and then something that a faster route cannot do."""

    def __init__(self, params, lr=0.1, then="host"):
        super().__init__(params, {"lr": lr})
        self.then, self.count = then, 0

    def step(self, closure=None):
        self.count += 1
        group, late = self.param_groups[0], self.count > 30 and self.then
        grads = [p.grad for p in group["params"]]
        if late == "graph":
            products = torch.autograd.grad(sum(grad.sum() for grad in grads), group["params"])
            grads = [grad / (1 + product.abs()) for grad, product in zip(grads, products, strict=True)]
        with torch.no_grad():
            lr = group["lr"]
            if late == "host":
                lr = lr / (1 + grads[0].norm().item())
            if late == "silent":  # a tensor is changed in place, where a number is replaced
                lr *= 0.9
            if late == "global":
                Late.shared = getattr(Late, "shared", 1) * 0.99
                lr = lr * Late.shared
            for p, grad in zip(group["params"], grads, strict=True):
                p -= lr * grad
        if late == "closure":
            closure()
            for p in group["params"]:
                p.data -= lr * p.grad


@pytest.mark.parametrize(
    ("then", "way"),
    [("nothing", "stacked"), ("host", "separate"), ("silent", "separate")]
    + [(then, "alone") for then in ("closure", "graph", "global")],
)
def test_an_optimizer_that_changes_its_ways_late_matches_a_plain_loop(sweep, settings_of, then, way):
    words = f"{WORDS} optim._target_={__name__}.Late +optim.then={then}"
    runs = sweep(words, (0.05, 0.1, 0.2))
    assert way_of(runs[0].summary["route"]) == way
    assert not hasattr(Late, "shared")
    for run, lr in zip(runs, (0.05, 0.1, 0.2), strict=True):
        make = lambda parameters, lr: Late(parameters, lr, then)  # noqa: E731
        expected = alone(replace(settings_of(words), lr=lr), make, closure=True, create_graph=then == "graph")
        if then == "global":
            del Late.shared
        torch.testing.assert_close(run.weights, expected, rtol=0, atol=1e-12)


def test_the_witness_catches_a_fault_in_the_stacking(sweep, settings_of, monkeypatch):
    monkeypatch.setitem(stacking.SCALED, "addcdiv", lambda y, z, factor: ("addcdiv", y * factor * 1.0001, z))
    route = sweep(f"{WORDS} optim._target_=torch.optim.NAdam", (0.01, 0.02))[0].summary["route"]
    assert (route["update"], route["why"]) == ("separate", ["under vmap the optimizer takes another step than alone"])


def test_the_stacked_square_root_is_exact_at_zero_and_infinity_and_close_elsewhere():
    values = torch.cat([torch.tensor([0, 1e-44, torch.inf]), torch.logspace(-38, 38, stacking.ROOT_SIZE)])
    rows = stacking.batched(values.repeat(2, 1))
    found = stacking.one_run(stacking.under_vmap(rows.sqrt, [rows]), 1)
    torch.testing.assert_close(found.double(), values.double().sqrt(), rtol=2e-7, atol=0)


class Noisy(torch.optim.SGD):
    """From its `start`th step on, it scales the gradient by a draw from one of the global generators."""

    def __init__(self, params, lr, source, start):
        super().__init__(params, lr)
        self.source, self.start, self.count = source, start, 0

    def step(self):
        self.count += 1
        draw = {"python": random.random, "numpy": np.random.rand}.get(self.source, lambda: torch.rand(()).item())
        with torch.random.fork_rng([], enabled=self.source == "forked"):
            self.param_groups[0]["params"][0].grad *= draw() if self.count >= self.start else 1
        super().step()


@pytest.mark.parametrize(("source", "start"), [("torch", 30), ("python", 30), ("numpy", 1), ("forked", 30)])
def test_members_in_threads_draw_what_they_would_alone(sweep, settings_of, monkeypatch, source, start):
    monkeypatch.setattr(plan, "CPU_VMAP_BYTES", 0)
    monkeypatch.setattr(plan, "TRACE_STEPS", 0)
    words, rates = (
        f"{WORDS} optim._target_={__name__}.Noisy +optim.source={source} +optim.start={start}",
        (0.1, 0.2, 0.3),
    )
    with using_threads(2):
        runs = sweep(words, rates)
    for run, lr in zip(runs, rates, strict=True):
        assert way_of(run.summary["route"]) == "separate"
        expected = alone(replace(settings_of(words), lr=lr), lambda *given, lr: Noisy(*given, lr, source, start))
        torch.testing.assert_close(run.weights, expected, rtol=0, atol=1e-12)


class Uneven(torch.optim.Optimizer):
    """SGD that later treats its parameters in a way that one flat vector would spoil, if its step size is large."""

    def __init__(self, params, lr, then):
        super().__init__(params, {"lr": lr})
        self.then, self.count = then, 0

    @torch.no_grad()
    def step(self, closure=None):
        self.count, lr = self.count + 1, self.param_groups[0]["lr"]
        late = self.count > 30 and self.then
        for index, p in enumerate(self.param_groups[0]["params"]):
            p -= lr * p.grad
            if late == "first" and not index:  # the bounds bind only after large steps
                p.clamp_(-0.6, 0.6)
            if late == "bounds":
                p.clamp_(-0.6 - index, 0.6 + index)
            if late == "norm" and lr > 0.1:
                p /= p.norm()
            if late == "memory" and lr > 0.1:
                p.data = 0.9 * p.data
            if late == "shape" and lr > 0.1:
                with contextlib.suppress(Exception):
                    p *= 0.9 ** p.dim()
        if late == "closure" and lr > 0.1:
            closure()
            for p in self.param_groups[0]["params"]:
                p -= lr * p.grad


@pytest.mark.parametrize(
    ("then", "vmap"),
    [("nothing", True), ("first", True), *((then, False) for then in ("bounds", "norm", "memory", "shape", "closure"))],
)
def test_only_an_elementwise_optimizer_keeps_one_flat_vector(sweep, settings_of, monkeypatch, then, vmap):
    monkeypatch.setattr(plan, "CPU_VMAP_BYTES", 2**20 * vmap)
    words, rates = f"{WORDS} optim._target_={__name__}.Uneven +optim.then={then}", (0.0001, 0.0002, 1.0)
    for run, lr in zip(sweep(words, rates), rates, strict=True):
        assert run.plan["flat"] == (then == "nothing") == (not run.plan["why"])
        expected = alone(replace(settings_of(words), lr=lr), lambda *given, lr: Uneven(*given, lr, then), closure=True)
        torch.testing.assert_close(run.weights, expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("vmap", [True, False])
def test_a_flat_optimizer_is_saved_and_probed_as_an_ordinary_one(sweep, monkeypatch, vmap):
    monkeypatch.setattr(plan, "CPU_VMAP_BYTES", 2**20 * vmap)
    words = f"{WORDS} optim._target_=torch.optim.AdamW +optim.foreach={not vmap} probes.preconditioned=true steps=8"
    flat, (ordinary,) = sweep(words, (0.01, 0.02, 0.03))[-1], sweep(words, [0.03])
    assert (flat.plan["flat"], flat.plan["why"], ordinary.plan["flat"]) == (True, [], False)
    (saved,), (expected,) = flat.checkpoint["optimizers"], ordinary.checkpoint["optimizers"]
    assert saved["param_groups"] == expected["param_groups"]
    torch.testing.assert_close(saved["state"], expected["state"], rtol=0, atol=1e-12)
    assert any("precondition" in key for key in ordinary.rows[-1])
    assert flat.rows[-1] == pytest.approx(ordinary.rows[-1], rel=1e-6)


def split(named, lr, leave=None):
    """Matrices to one optimizer, and the rest to another."""
    named = [(name, p) for name, p in named if name != leave]
    matrices, rest = ([p for _, p in named if (p.dim() == 2) == wanted] for wanted in (True, False))
    return [torch.optim.SGD(matrices, lr, momentum=0.9), torch.optim.AdamW(rest, lr / 10)]


@pytest.mark.parametrize("vmap", [True, False])
def test_several_optimizers_with_a_schedule_and_clipping_match_a_plain_loop(sweep, settings_of, monkeypatch, vmap):
    monkeypatch.setattr(plan, "CPU_VMAP_BYTES", 2**20 * vmap)
    monkeypatch.setattr(plan, "TRACE_STEPS", 0)
    words = f"{WORDS} optim._target_={__name__}.split clip=0.2 schedule=cosine"
    last = sweep(words, (0.1, 0.2, 0.3))[-1]
    assert last.summary["route"] == {"training": "cohort", "update": "stacked" if vmap else "separate", "why": []}
    task = build_task(settings_of(words))
    optimizers = split(task.model.named_parameters(), 0.3)
    schedules = [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS) for optimizer in optimizers]
    for batch in task.batches.between(0, STEPS):
        task.model.zero_grad()
        task.problem.loss(task.model, batch).backward()
        nn.utils.clip_grad_norm_(task.model.parameters(), 0.2)
        for each in (*optimizers, *schedules):
            each.step()
    torch.testing.assert_close(last.weights, dict(task.model.state_dict()), rtol=0, atol=1e-10)
    for saved, optimizer in zip(last.checkpoint["optimizers"], optimizers, strict=True):
        torch.testing.assert_close(saved["state"], optimizer.state_dict()["state"], rtol=0, atol=1e-10)


@dataclass(frozen=True, kw_only=True)
class Normalised(Rule):
    mixes: bool = False

    def direction(self, grad, state):
        return grad / grad.norm(dim=None if self.mixes else -1, keepdim=True)


@pytest.mark.parametrize(("mixes", "way"), [(False, "rule"), (True, "alone")])
def test_a_rule_of_the_users_trains_in_a_cohort_unless_it_mixes_the_runs(sweep, settings_of, mixes, way):
    words = f"{WORDS} optim._target_={__name__}.Normalised +optim.mixes={mixes}"
    last, task = sweep(words, (0.1, 0.2))[-1], build_task(settings_of(words))
    assert way_of(last.summary["route"]) == way
    for batch in task.batches.between(0, STEPS):
        grad = nn.utils.parameters_to_vector(
            torch.autograd.grad(task.problem.loss(task.model, batch), task.model.parameters())
        )
        nn.utils.vector_to_parameters(task.point() - 0.2 * grad / grad.norm(), task.model.parameters())
    torch.testing.assert_close(last.weights, dict(task.model.state_dict()))


class HeavyBall(torch.optim.Optimizer):
    """It gives each parameter new memory, and keeps the old."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    def step(self):
        for p in self.param_groups[0]["params"]:
            before, self.state[p]["before"] = self.state[p].get("before", p.data), p.data
            p.data = p.data - self.param_groups[0]["lr"] * p.grad + 0.9 * (p.data - before)


class Limited(HeavyBall):
    """Its limit depends on the step size, is no Python float, and binds only for a large one."""

    def __init__(self, params, lr, form="numpy"):
        super().__init__(params, lr)
        self.limit = np.sqrt([lr])[0] / 20 if form == "numpy" else (lr**0.5 / 20,)

    def step(self):
        for p in self.param_groups[0]["params"]:
            limit = float(np.squeeze(self.limit))
            p.data -= (self.param_groups[0]["lr"] * p.grad).clamp(-limit, limit)


class InATuple(Limited):
    def __init__(self, params, lr):
        super().__init__(params, lr, "tuple")


class Freezing(torch.optim.SGD):
    def step(self, closure=None):
        self.count = getattr(self, "count", 0) + 1
        self.param_groups[0]["params"][0].requires_grad_(self.count < 10)
        super().step()


class RandomStart(HeavyBall):
    def __init__(self, params, lr):
        super().__init__(params, lr)
        self.gains = [torch.rand_like(p) for p in self.param_groups[0]["params"]]

    def step(self):
        for p, gain in zip(self.param_groups[0]["params"], self.gains, strict=True):
            p.data -= self.param_groups[0]["lr"] * gain * p.grad


@pytest.mark.parametrize("kind", [HeavyBall, Limited, InATuple, Freezing, RandomStart])
def test_an_optimizer_with_odd_habits_matches_a_plain_loop(sweep, settings_of, kind):
    words, rates = f"{WORDS} optim._target_={__name__}.{kind.__name__} probes.noise=true", (0.0001, 0.0002, 0.3)

    def make(parameters, lr):
        seed_step(0, 0, 5)
        return kind(parameters, lr)

    for run, lr in zip(sweep(words, rates), rates, strict=True):
        torch.testing.assert_close(run.weights, alone(replace(settings_of(words), lr=lr), make), rtol=0, atol=1e-11)


def test_a_dry_run_times_the_route_that_the_optimizer_will_take(settings_of, monkeypatch):
    timed = []
    monkeypatch.setattr(estimate, "STEPS", 20)  # beyond the step at which `Late` changes
    monkeypatch.setattr(estimate, "Speed", lambda *_: None)
    monkeypatch.setattr(estimate, "build_cohort", lambda *given: timed.append(given[1]) or plan.build_cohort(*given))
    estimate._speed(settings_of(f"{WORDS} optim._target_={__name__}.Late optim.lr=0.1"), 3, Machine(), CPU, 1)
    assert [(route.flat, route.stacked) for route in timed] == [(True, True), (False, True), (False, False)]


class Shaking(torch.optim.SGD):
    def zero_grad(self, set_to_none=True):
        super().zero_grad()
        self.param_groups[0]["params"][0].data.mul_(0.99)


def test_an_optimizers_own_zero_grad_is_called(sweep, settings_of):
    words = f"{WORDS} optim._target_={__name__}.Shaking"
    last, task = sweep(words, (0.1, 0.2))[-1], build_task(settings_of(words))
    optimizer = Shaking(task.model.parameters(), 0.2)
    for batch in task.batches.between(0, STEPS):
        optimizer.zero_grad()
        task.problem.loss(task.model, batch).backward()
        optimizer.step()
    torch.testing.assert_close(last.weights, dict(task.model.state_dict()))


def test_a_parameter_that_no_optimizer_holds_is_named(train, capsys):
    run = train(f"{WORDS} optim._target_={__name__}.split +optim.leave=2.bias optim.lr=0.1 steps=2")
    assert "holds 2.bias" in capsys.readouterr().err
    assert "holds 2.bias" in run.summary["notes"][0]


def talkative(named, lr):
    print("A talkative optimizer is built.")
    return torch.optim.SGD([p for _, p in named], lr)


def test_what_an_optimizer_prints_when_it_is_built_is_shown_once(sweep, capsys):
    sweep(f"{WORDS} optim._target_={__name__}.talkative steps=2", (0.1, 0.2))
    assert capsys.readouterr().out.count("talkative optimizer") == 1


def test_sam_takes_its_base_optimizer_by_name(sweep, settings_of):
    library = pytest.importorskip("pytorch_optimizer")
    words = f"{WORDS} optim._target_=pytorch_optimizer.SAM +optim.base_optimizer=torch.optim.SGD optim.lr=0.1"
    make = lambda parameters, lr: library.SAM(parameters, torch.optim.SGD, lr=lr)  # noqa: E731
    torch.testing.assert_close(sweep(words, (0.2, 0.1))[1].weights, alone(settings_of(words), make, closure=True))


class Newton(torch.optim.Optimizer):
    """Steps along H·g, so it shows the Hessian that it sees."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    def step(self):
        params = self.param_groups[0]["params"]
        products = torch.autograd.grad([p.grad for p in params], params, [p.grad.detach() for p in params])
        for p, product in zip(params, products, strict=True):
            p.data -= self.param_groups[0]["lr"] * product


def test_a_second_order_optimizer_sees_the_hessian_of_its_basis(sweep):
    """A rotation commutes with a step along H·g."""
    words = f"{WORDS} optim._target_={__name__}.Newton steps=5"
    plain, rotated = (sweep(f"{words} basis={basis}", [0.5])[0].weights for basis in ("plain", "rotated"))
    torch.testing.assert_close(rotated, plain, rtol=0, atol=1e-12)


class Whitening(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    def step(self):
        for p in self.param_groups[0]["params"]:
            if not p.grad.square().sum().isfinite():
                raise torch.linalg.LinAlgError("no convergence")
            p.data -= self.param_groups[0]["lr"] * (p.grad + p.data)


def test_an_optimizer_that_fails_on_an_overflow_has_diverged_and_harms_no_other_run(sweep):
    calm, wild = sweep(f"{WORDS} optim._target_={__name__}.Whitening", (0.1, 1e30))
    assert (calm.summary["status"], wild.summary["status"]) == ("finished", "diverged")
    assert calm.summary["route"]["training"] == "cohort"
