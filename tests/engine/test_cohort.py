import shutil
from dataclasses import replace

import pandas as pd
import pytest
import torch
from pytorch_lightning import Trainer

from bench.callbacks.probes import build_probes
from bench.engine.assembly import build_task
from bench.engine.batches import BLOCK
from bench.engine.cohort import Cohort
from bench.engine.recipe import Recipe
from bench.engine.route import Backend, Route
from bench.probes.fast.threads import using_threads
from bench.probes.isolation import tensor_float

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SMALL = "steps=20 batch_size=8 precision=float64 data.subset=48 data.test_subset=16 probes.every=10"
MLP = "model=mlp model.hidden=[6]"
CNN = "model=cnn model.channels=[2,3]"
GPT = (
    "model=gpt model.layers=1 model.width=8 model.heads=2 model.tied=true data=pydoc data.context=6 data.vocab_size=12"
)
MEMBERS = [(0, 0.01), (0, 0.03), (1, 0.02)]
LOOP, VMAP, TRACED = Backend(), Backend(vectorised=True), Backend(vectorised=True, traced=True)
APART, CPU = Backend(traced=True, channels_last=True), torch.device("cpu")


def fit(module, settings, device):
    probes = build_probes(settings)
    Trainer(
        accelerator=device.type,
        devices=1,
        max_epochs=1,
        callbacks=probes,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(module)
    return [pd.DataFrame(record.rows) for record in probes[0].recorder.records]


def cohort_of(settings, members, backend, device):
    tasks = {seed: build_task(replace(settings, seed=seed), device) for seed, _ in members}
    return Cohort([(tasks[seed], Recipe.of(replace(settings, lr=lr))) for seed, lr in members], Route(backend))


@pytest.mark.parametrize(
    ("words", "backend"),
    [
        (f"{MLP} optim=adagrad", TRACED),
        (f"{MLP} optim=adagrad_norm basis=rotated probes=light", LOOP),
        (f"{MLP} optim=adagrad basis=rotated basis.fraction=0.5 probes=light", TRACED),
        (f"{MLP} optim=adagrad basis=equalised probes=light", TRACED),
        (f"{MLP} optim=adamw optim.decay_on=matrices clip=0.3 schedule=cosine warmup=5 floor=0.1 probes=off", TRACED),
        (f"{CNN} optim=sgd probes.curvature_count=0", VMAP),
        (f"{CNN} optim=momentum model.norm=batch sampling=shuffle probes.curvature=false probes.noise=false", TRACED),
        # A bias before BatchNorm has a gradient of pure rounding, which the default ε would magnify 10⁸ times.
        (f"{CNN} optim=rmsprop optim.eps=1e-4 model.norm=batch data.augment=true probes=off", LOOP),
        (f"{CNN} optim=signsgd basis=spiked data.augment=true schedule=inverse_sqrt probes=light", TRACED),
        (f"{GPT} optim=sgd basis=rotated probes.curvature_count=0", TRACED),
        (f"{GPT} optim=adagrad model.bias=false probes=light", Backend(traced=True)),
    ],
)
def test_member_matches_the_same_task_in_a_stock_trainer(settings_of, device, words, backend):
    settings = settings_of(f"{SMALL} {words}")
    cohort = cohort_of(settings, MEMBERS, backend, device)
    tables = fit(cohort, settings, device)
    for member, (seed, lr) in enumerate(MEMBERS[1:], 1):
        task = build_task(replace(settings, seed=seed, lr=lr), device)
        (table,) = fit(task, settings, device)
        assert list(table["step"]) == [0, 10, 20]
        torch.testing.assert_close(cohort.points[member].cpu(), task.point(), rtol=0, atol=1e-9)
        pd.testing.assert_frame_equal(tables[member], table, rtol=1e-6, atol=1e-9)
        for name, tensor in task.constants().items():
            torch.testing.assert_close(cohort.constants[name][member].cpu(), tensor)


@pytest.mark.parametrize("backend", [LOOP, VMAP, TRACED, Backend(traced=True)])
@pytest.mark.parametrize("model", [MLP, GPT])
def test_dropout_in_a_cohort_draws_the_masks_of_the_plain_route(settings_of, model, backend):
    settings = settings_of(f"{SMALL} {model} model.dropout=0.3 optim=sgd seed=1 optim.lr=0.02")
    task, cohort = build_task(settings), cohort_of(settings, [(1, 0.01), (1, 0.03), (1, 0.02)], backend, CPU)
    with using_threads(2):
        for module in (task, cohort):
            module.advance(20)
    torch.testing.assert_close(cohort.points[2], task.point(), rtol=0, atol=1e-12)
    (without := build_task(settings_of(f"{SMALL} {model} optim=sgd seed=1 optim.lr=0.02"))).advance(20)
    assert (without.point() - task.point()).abs().max() > 1e-5


def test_task_matches_a_plain_loop_with_torchs_own_clipping_and_schedule(settings_of, device):
    settings = settings_of(f"{SMALL} {MLP} optim=adam optim.lr=0.01 clip=0.3 schedule=cosine floor=0.1 probes=off")
    task, plain = build_task(settings, device), build_task(settings, device)
    fit(task, settings, device)
    optimizer = torch.optim.Adam(plain.model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20, eta_min=0.001)
    for inputs, targets in plain.batches.between(0, 20):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(plain.model(inputs), targets).backward()
        torch.nn.utils.clip_grad_norm_(plain.model.parameters(), 0.3)
        optimizer.step()
        schedule.step()
    torch.testing.assert_close(task.point(), plain.point().cpu(), rtol=0, atol=1e-10)


def test_warm_up_rises_in_equal_steps_and_inverse_sqrt_falls_from_its_end(settings_of):
    schedule = settings_of("schedule=inverse_sqrt warmup=4").schedule
    assert [schedule.factor(step, 100) for step in (0, 1, 3, 15, 63)] == [0.25, 0.5, 1, 0.5, 0.25]


@pytest.mark.parametrize("model", [MLP, CNN, GPT])
def test_rotation_leaves_sgd_unchanged_and_changes_adagrad(settings_of, device, model):
    def losses(optimizer, basis):
        settings = settings_of(f"{SMALL} {model} optim={optimizer} basis={basis} probes=off")
        return fit(cohort_of(settings, [(0, 0.1)], LOOP, device), settings, device)[0]["loss"]

    assert list(losses("sgd", "rotated")) == pytest.approx(list(losses("sgd", "plain")), rel=1e-10)
    assert abs(losses("adagrad", "rotated").iloc[-1] - losses("adagrad", "plain").iloc[-1]) > 1e-4


@pytest.mark.parametrize("model", [MLP, CNN, GPT])
def test_a_member_that_diverges_is_marked_and_harms_no_other(settings_of, device, model):
    settings = settings_of(f"{SMALL} {model} optim=sgd probes=light")
    calm, wild = (cohort_of(settings, [(0, 0.1), (0, lr), (0, 0.2)], TRACED, device) for lr in (0.3, 1e300))
    expected, found = fit(calm, settings, device), fit(wild, settings, device)
    assert not wild.points[1].isfinite().all()
    assert [record.diverged for record in wild.trainer.callbacks[0].recorder.records] == [False, True, False]
    torch.testing.assert_close(wild.points[[0, 2]], calm.points[[0, 2]], rtol=0, atol=1e-13 * (device.type == "cuda"))
    pd.testing.assert_frame_equal(found[2], expected[2], rtol=1e-10)


@pytest.mark.parametrize("words", [CNN, f"{CNN} model.norm=batch model.dropout=0.2", f"{GPT} basis=rotated"])
def test_probes_on_or_off_give_identical_weights(train, words):
    on, off = (
        torch.load(train(f"{SMALL} precision=float32 {words} probes={probes}").folder / "checkpoint.pt")["model"]
        for probes in ("default", "off")
    )
    torch.testing.assert_close(on, off, rtol=0, atol=0)


def test_tf32_is_on_for_training_alone(train):
    with tensor_float(True):
        assert torch.get_float32_matmul_precision() == "high"  # what Lightning asks on a GPU
    coarse, fine = (train(f"{SMALL} {CNN} precision={name} probes=light").metrics for name in ("tf32", "float32"))
    pd.testing.assert_series_equal(coarse.iloc[0], fine.iloc[0], rtol=1e-6)
    assert coarse["loss"].iloc[-1] == pytest.approx(fine["loss"].iloc[-1], rel=0.02)
    assert torch.get_float32_matmul_precision() == "highest"


@pytest.mark.parametrize("seeds", [(0, 0, 0), (0, 1, 2)])
@pytest.mark.parametrize(
    "words",
    [
        f"{CNN} model.norm=batch optim=sgd",
        f"{CNN} optim=adagrad_norm basis=spiked data.augment=true sampling=shuffle",
        f"{MLP} optim=adamw basis=rotated clip=0.3 schedule=cosine warmup=5",
        f"{GPT} optim=momentum clip=1.0 schedule=inverse_sqrt",
    ],
)
def test_members_on_threads_of_their_own_match_the_loop(settings_of, words, seeds):
    settings = settings_of(f"{SMALL} {words} steps={BLOCK + 9}")
    members = list(zip(seeds, (0.001, 0.002, 0.003), strict=True))
    threaded, looped = (cohort_of(settings, members, backend, CPU) for backend in (APART, LOOP))
    with using_threads(2):
        for stop in (1, 7, BLOCK + 9):
            threaded.advance(stop)
        assert torch.get_num_threads() == 2
    looped.advance(BLOCK + 9)
    torch.testing.assert_close(threaded.tensors(), looped.tensors(), rtol=0, atol=1e-11)


@pytest.mark.parametrize("model", [CNN, f"{GPT} basis=rotated"])
@pytest.mark.parametrize("probes", ["probes=off", "probes.noise=false probes.curvature=false"])
def test_chunks_on_threads_of_their_own_give_the_metrics_of_a_stock_trainer(settings_of, model, probes, monkeypatch):
    settings = settings_of(f"{SMALL} {model} {probes} data.subset=47")
    (expected,) = fit(build_task(replace(settings, seed=1, lr=0.02), CPU), settings, CPU)
    monkeypatch.setattr("bench.engine.population.TRACE_BYTES", 0)
    monkeypatch.setattr("bench.probes.fast.shortcuts.LEAST_BYTES", 0)
    monkeypatch.setattr("bench.probes.traits.Traits.chunk_size", lambda *_: 5)
    cohort = cohort_of(settings, MEMBERS, APART, CPU)
    with using_threads(2):
        pd.testing.assert_frame_equal(fit(cohort, settings, CPU)[2], expected, rtol=1e-8, atol=1e-11)
    assert any(key[0] == "mean" for key in cohort.programs)


def test_members_that_train_apart_go_on_when_the_first_has_diverged(settings_of):
    settings = settings_of(f"{SMALL} {MLP} optim=adam probes=light")
    calm, wild = (cohort_of(settings, [(0, lr), (0, 0.01), (0, 0.02)], APART, CPU) for lr in (0.03, 1e308))
    with using_threads(2):
        expected, found = fit(calm, settings, CPU), fit(wild, settings, CPU)
    assert wild.diverged == {0}
    assert torch.equal(wild.points[1:], calm.points[1:])
    pd.testing.assert_frame_equal(found[2], expected[2], check_exact=True)


@pytest.mark.skipif(not shutil.which("g++"), reason="compiling for a CPU needs a C++ compiler")
def test_compiled_members_on_threads_match_the_loop(settings_of):
    settings = settings_of(f"{SMALL} {MLP} optim=adam clip=1.0 schedule=cosine")
    compiled, looped = (cohort_of(settings, MEMBERS, b, CPU) for b in (replace(APART, compiled=True), LOOP))
    with using_threads(2):
        compiled.advance(20)
    looped.advance(20)
    torch.testing.assert_close(compiled.tensors(), looped.tensors(), rtol=0, atol=1e-9)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="only a GPU compiles a vmap of large models")
@pytest.mark.parametrize("model", [CNN, GPT])
def test_compiled_cohort_matches_the_loop(settings_of, device, model):
    settings = settings_of(f"{SMALL} {model} optim=momentum clip=1.0 basis=rotated probes=off")
    compiled, looped = (cohort_of(settings, MEMBERS, b, device) for b in (replace(TRACED, compiled=True), LOOP))
    compiled.advance(20)
    looped.advance(20)
    torch.testing.assert_close(compiled.points, looped.points, rtol=0, atol=1e-8)
