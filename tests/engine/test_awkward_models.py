"""Any model trains as it does in a plain loop, on whichever route it is given."""

import importlib
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given
from hypothesis import settings as tuned
from hypothesis import strategies as st

from bench.config.settings import Machine
from bench.engine import plan, trial
from bench.engine.assembly import build_task
from bench.engine.functional import Functional
from bench.engine.tracing import Program
from bench.probes.isolation import CPU
from tests.engine import awkward
from tests.engine.plain import loop_in_a_basis, plain_loop, seed_all

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

STEPS, RATES = 18, (0.02, 0.05)
COMMON = f"steps={STEPS} batch_size=6 precision=float64 device=cpu probes=off probes.count=2"
OPTIMIZERS = {
    "optim=sgd": torch.optim.SGD,
    "optim=adamw optim.weight_decay=0.1 optim.eps=1e-3": partial(torch.optim.AdamW, weight_decay=0.1, eps=1e-3),
    "optim=custom optim._target_=torch.optim.NAdam +optim.eps=1e-3": partial(torch.optim.NAdam, eps=1e-3),
}


def words_of(parts):
    return f"{COMMON} problem=custom problem._target_={awkward.__name__}.build +problem.parts=[{','.join(parts)}]"


@pytest.fixture(autouse=True)
def _traced(monkeypatch):
    monkeypatch.setattr(plan, "TRACE_STEPS", 0)
    plan._known_by_key.cache_clear()


def expected_weights(settings, parts, make):
    task = build_task(settings)
    seed_all(settings.seed)
    problem = awkward.build(parts)
    model, batches = problem.model.double(), list(task.batches.between(0, STEPS))
    if "Lazy" in parts:  # its first weights are drawn by the run
        model.load_state_dict(task.model.state_dict())
    try:
        if not task.basis:
            return plain_loop(model, problem.loss, batches, make(model.parameters(), lr=settings.lr), settings.seed)
        matrix = task.basis.push(torch.eye(task.layout.dimension, dtype=torch.float64)).T
        return loop_in_a_basis(model, problem.loss, batches, partial(make, lr=settings.lr), matrix, settings.seed)
    finally:
        awkward.CALLS = 0


def assert_plain(sweep, settings_of, parts, optimizer="optim=sgd", more=""):
    words = f"{words_of(parts)} {optimizer} {more}"
    runs = sweep(words, RATES)
    expected = expected_weights(replace(settings_of(words), lr=RATES[-1]), parts, OPTIMIZERS[optimizer])
    torch.testing.assert_close(runs[-1].weights, expected, rtol=0, atol=1e-9)
    return runs[-1].summary["route"]


@pytest.mark.parametrize("part", awkward.PARTS)
def test_each_awkward_part_trains_as_in_a_plain_loop(sweep, settings_of, part):
    route = assert_plain(sweep, settings_of, [part])
    if part in awkward.IN_A_COHORT:
        assert (route["training"], route["why"]) == ("cohort", [])
    assert route["training"] == "cohort" or route["why"]


@tuned(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    parts=st.lists(st.sampled_from(awkward.IN_A_COHORT) | st.sampled_from(list(awkward.PARTS)), min_size=2, max_size=3),
    optimizer=st.sampled_from(list(OPTIMIZERS)),
    basis=st.sampled_from(["plain", "rotated", "spiked basis.scale=2 basis.fraction=0.2"]),
    probes=st.sampled_from(["", "probes.noise=true"]),
    vmap=st.booleans(),
)
def test_compositions_train_as_in_a_plain_loop(sweep, settings_of, parts, optimizer, basis, probes, vmap):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plan, "CPU_VMAP_BYTES", 2**20 * vmap)
        assert_plain(sweep, settings_of, parts, optimizer, f"basis={basis} seed=3 {probes}")


@pytest.mark.parametrize(("part", "members"), [("Ordinary", 4), ("DrawsAtTheStart", 2), ("Dropout", 2)])
def test_seeds_share_a_cohort_only_if_they_differ_in_tensors_alone(sweep, settings_of, part, members):
    words = f"{COMMON} data.subset=24 optim=sgd model=custom model._target_={awkward.__name__}.classifier"
    words += f" +model.parts=[{part}]"
    last = sweep(words, RATES, seeds=(0, 1))[-1]
    assert (last.summary["route"]["training"], len(last.plan["members"])) == ("cohort", members)
    task = build_task(settings_of(f"{words} seed=1"))
    optimizer = torch.optim.SGD(task.model.parameters(), RATES[-1])
    expected = plain_loop(
        task.model, lambda m, b: F.cross_entropy(m(b[0]), b[1]), task.batches.between(0, STEPS), optimizer, 1
    )
    torch.testing.assert_close(last.weights, expected, rtol=0, atol=1e-10)


def route_of(settings_of, part):
    settings = settings_of(f"{words_of([part])} optim=sgd")
    return plan.choose_route([replace(settings, lr=lr) for lr in RATES], Machine(), CPU)[1]


@pytest.mark.parametrize(
    ("part", "reason"),
    [
        ("FaintlyInADict", "reaches 1.layer.weight by another way"),
        ("ClampedThroughAList", "reaches 1.layer.weight by another way"),
        ("ClampedInPlace", "writes to its weights"),
        ("Constrained", "cannot run under vmap"),
        ("HookOnAWeight", "1.layer.weight has a gradient hook"),
        ("HookOnAnActivation", "hooks on its gradients"),
        ("CountsInADict", "changes model.1.state"),
        ("CountsInAGlobal", "changes CALLS"),
        ("SkippedAtRandom", "Python's or NumPy's generator"),
        ("Branches", "reads values on the host"),
    ],
)
def test_what_would_act_only_late_is_ruled_out_at_the_start(settings_of, part, reason):
    route = route_of(settings_of, part)
    assert route.backend is None
    assert reason in route.why[0]


@pytest.mark.parametrize("part", ["InAList", "HookOnAWeight", "HookOnALayer", "SkippedAtRandom", "ThroughNumPy"])
def test_comparing_results_catches_a_model_that_the_inspection_lets_through(sweep, settings_of, monkeypatch, part):
    monkeypatch.setattr(plan, "habits_of", lambda task: trial.Habits(False, frozenset()))
    route = assert_plain(sweep, settings_of, [part])
    assert route["why"]


@pytest.mark.parametrize("error", [1e-6, float("nan")])
def test_a_broken_trace_is_dropped_and_the_cohort_is_kept(settings_of, monkeypatch, error):
    honest = Program.__call__
    monkeypatch.setattr(Program, "__call__", lambda *a, **k: tuple(part * (1 + error) for part in honest(*a, **k)))
    route = route_of(settings_of, "Ordinary")
    assert (route.backend.vectorised, route.backend.traced) == (False, False)


def test_a_shortcut_that_breaks_late_is_caught_and_the_runs_start_again(sweep, settings_of, monkeypatch):
    honest, calls = Functional.gradients, []

    def gradients(*arguments, **options):
        calls.append(1)
        losses, grads = honest(*arguments, **options)
        return losses, grads * (1.01 if len(calls) > 10 else 1)

    monkeypatch.setattr(plan, "TRACE_STEPS", 10**6)
    monkeypatch.setattr(Functional, "gradients", gradients)
    route = assert_plain(sweep, settings_of, ["Ordinary"])
    assert route["training"] == "alone"
    assert f"at step {STEPS}" in route["why"][0]


def test_a_nan_that_only_a_shortcut_makes_does_not_pass_for_divergence(sweep, settings_of, monkeypatch):
    honest = Functional.gradients
    rare = build_task(settings_of(words_of(["Ordinary"]))).batches.at(9)[0]

    def gradients(self, weights, constants, batch, *more):
        losses, grads = honest(self, weights, constants, batch, *more)
        return losses, grads * (float("nan") if torch.equal(batch[0], rare) else 1)

    monkeypatch.setattr(plan, "TRACE_STEPS", 10**6)
    monkeypatch.setattr(Functional, "gradients", gradients)
    assert "at step 9" in assert_plain(sweep, settings_of, ["Ordinary"])["why"][0]


def test_state_that_no_inspection_can_see_is_caught_during_the_run(sweep, settings_of, plugin, monkeypatch):
    plugin(
        "outside",
        """
        import os
        from tests.engine.awkward import build as inner

        def build():
            problem = inner(["Ordinary"])
            problem.model[1].factor = lambda h: float(os.environ["GAIN"])
            return problem
        """,
    )
    importlib.import_module("outside")
    monkeypatch.setenv("GAIN", "1")
    words = f"{COMMON} optim=sgd problem=custom problem._target_=outside.build"
    assert sweep(words, RATES)[0].summary["route"]["why"] == []
    monkeypatch.setenv("GAIN", "2")  # the traced step, which is kept for this workload, still has 1
    assert "other numbers" in sweep(words, RATES)[0].summary["route"]["why"][0]
