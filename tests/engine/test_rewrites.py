"""A rewritten trace gives the values and gradients of plain PyTorch in float64, and is rewritten where it should be."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from bench.config.settings import Machine
from bench.engine import rewrites
from bench.engine.assembly import build_task
from bench.engine.cohort import Cohort
from bench.engine.plan import choose_route
from bench.engine.recipe import Recipe
from bench.engine.route import Backend, Route
from bench.engine.tracing import Program
from bench.probes.fast import matrices
from bench.probes.fast.kernels import Replacing
from bench.probes.fast.threads import using_threads

aten = torch.ops.aten
BACKEND = Backend(traced=True, channels_last=True, rewritten=True, onednn=True)
IMAGES, HEADS = [(24, 3, 24, 32), (16, 3, 3, 3), (16,)], [(16, 4, 32, 8)] * 3
FUSED = "_scaled_dot_product_flash_attention_for_cpu"


def convolved(x, w, b):
    return F.conv2d(x, w, b, padding=1)


def attend(**options):
    return lambda q, k, v: F.scaled_dot_product_attention(q, k, v, **options)


# A function, the shapes of its arguments, and operations that the trace must and must not have.
CASES = {
    "a linear layer": (F.linear, [(2, 100, 130), (90, 130), (90,)], "_linear_pointwise", "mm("),
    "a tall linear layer": (F.linear, [(900, 30), (200, 30)], "_linear_pointwise", "mm("),
    "a small linear layer": (F.linear, [(9, 13), (7, 13), (7,)], "addmm", "_linear_pointwise"),
    "a scaled product": (lambda c, a, b: c.addmm(a, b, alpha=2), [(128,), (128, 128), (128, 128)], "addmm", "?"),
    "a matrix added to a product": (torch.addmm, [(128, 128)] * 3, "addmm", "?"),
    "strided operands": (lambda a, b: a[::2, 1:] @ b[:-1, ::2], [(256, 129), (129, 256)], "_linear_pointwise", "mm("),
    "a convolution": (convolved, IMAGES, "[True, True, False]", "[True, True, True]"),
    "pooling": (lambda *given: torch.nn.AvgPool2d(2)(convolved(*given)), IMAGES, "cat", "avg_pool"),
    "overlapping pooling": (lambda *given: F.avg_pool2d(convolved(*given), 2, 1), IMAGES, "avg_pool", "cat"),
    "pooling of odd images": (lambda *given: F.avg_pool2d(convolved(*given)[..., 1:], 2), IMAGES, "avg_pool", "cat"),
    "doubling": (lambda *given: F.interpolate(convolved(*given), scale_factor=2), IMAGES, "cat", "nearest2d.default"),
    "tripling": (lambda *given: F.interpolate(convolved(*given), scale_factor=3), IMAGES, "nearest2d.default", "cat"),
    "a small GELU": (lambda x: F.gelu(x).view(-1), [(3, 5, 4)], "transpose", "?"),
    "an approximate GELU": (lambda x: F.gelu(x, approximate="tanh"), [(5, 4)], "transpose", "?"),
    "a GELU of one column": (F.gelu, [(5, 1)], "gelu", "transpose"),
    "few classes": (lambda x: x.log_softmax(-1).view(-1), [(3, 40, 10)], "-2, False", "-1, False"),
    "few rows and classes": (lambda x: x.log_softmax(2), [(30, 10, 10)], "2, False", "transpose"),
    "classes along another axis": (lambda x: x.log_softmax(1), [(3, 40, 10)], "1, False", "transpose"),
    "attention": (attend(scale=0.2), HEADS, "bmm", FUSED),
    "causal attention": (attend(is_causal=True), HEADS, "bmm", FUSED),
    "masked attention": (attend(attn_mask=torch.arange(32)[None] % 3 > 0), HEADS, FUSED, "bmm"),
}


@pytest.fixture(autouse=True)
def on_any_processor(monkeypatch):
    if not hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        pytest.skip("PyTorch has no oneDNN")
    monkeypatch.setattr(matrices, "prefers_onednn", lambda: True)
    torch.manual_seed(0)


def value_and_gradients(function, *arguments):
    leaves = [argument.detach().requires_grad_() for argument in arguments]
    value = function(*leaves)
    delta = torch.empty_like(value).copy_(torch.arange(value.numel()).view(value.shape) % 7 - 2)
    return value.detach(), *torch.autograd.grad(value, leaves, delta)


@pytest.mark.parametrize("name", CASES)
def test_a_rewritten_trace_equals_plain_pytorch_in_float64(name):
    function, shapes, present, absent = CASES[name]

    def rewritten(*arguments):
        with Replacing(rewrites.layers(BACKEND)):
            return function(*arguments)

    traced_on, given = ([torch.randn(shape) for shape in shapes] for _ in range(2))
    program = Program(lambda *a: value_and_gradients(rewritten, *a), traced_on, rewrites=rewrites.operations(BACKEND))
    assert present in program.code
    assert absent not in program.code
    for found, expected in zip(
        program(*given), value_and_gradients(function, *(t.double() for t in given)), strict=True
    ):
        assert (found - expected).norm() <= 1e-5 * expected.norm()


def test_a_wrong_rewrite_is_noticed_and_dropped(settings_of, monkeypatch):
    settings = settings_of("model=mlp model.hidden=[256,256,256] data=digits batch_size=256 steps=300 optim=sgd")
    monkeypatch.setitem(rewrites.ANY_CPU, aten.gelu.default, lambda x, **_: x.relu())
    _, route = choose_route([settings, replace(settings, lr=0.5)], Machine(), torch.device("cpu"))
    assert route.backend == Backend(traced=True, channels_last=True)
    assert "other numbers" in route.why[0]


@pytest.mark.parametrize(
    "words",
    [
        "model=cnn model.channels=[32,32] model.hidden=[128] data=digits batch_size=128",
        "model=gpt model.layers=1 data=pydoc data.context=32 batch_size=16",
    ],
)
def test_rewritten_members_follow_a_plain_loop_and_resume_bit_for_bit(settings_of, words):
    runs = [settings_of(f"{words} optim=sgd optim.lr={lr} steps=6") for lr in (0.1, 0.2, 0.05)]
    task, plain = build_task(runs[0]), build_task(runs[1])
    whole, first, second = (Cohort([(task, Recipe.of(run)) for run in runs], Route(BACKEND)) for _ in range(3))
    with using_threads(2):
        whole.advance(6)
        first.advance(3)
        second.steps_done = 3
        for name, tensor in second.tensors().items():
            tensor.copy_(first.tensors()[name])
        second.advance(6)
    assert torch.equal(second.points, whole.points)
    plain.advance(6)
    assert (whole.points[1] - plain.point()).norm() < 1e-4 * (plain.point() - task.point()).norm()


def test_a_run_that_was_planned_without_rewrites_resumes_without_them():
    recorded = {"backend": {"vectorised": False, "traced": True, "compiled": False, "channels_last": True}}
    assert rewrites.operations(Route.recorded(recorded).backend) == {}
    assert Route.recorded(Route(BACKEND).record()).backend == BACKEND
