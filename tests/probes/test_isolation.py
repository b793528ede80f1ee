"""Probes leave everything as it was."""

import copy
import io
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from bench.probes import measure
from tests.probes.oracles import assert_noise, cross_entropy, example_gradients, on

ROOT = Path(__file__).parents[2]


def state(model, data, device):
    return copy.deepcopy(
        {
            "tensors": model.state_dict(),
            "grads": [p.grad for p in model.parameters()],
            "identities": [id(tensor) for tensor in (*model.parameters(), *model.buffers())],
            "modes": [layer.training for layer in model.modules()],
            "data": data,
            "python": random.getstate(),
            "numpy": np.random.get_state()[1].astype(int),
            "torch": torch.get_rng_state(),
            "device": torch.cuda.get_rng_state() if device.type == "cuda" else None,
            "switches": [torch.backends.cudnn.enabled, torch.backends.cuda.flash_sdp_enabled()],
        }
    )


@pytest.mark.parametrize("fails", [False, True])
def test_model_data_and_generators_are_untouched(fails, device):
    layers = (
        nn.ELU(inplace=True),
        nn.Linear(3, 4),
        nn.BatchNorm1d(4),
        nn.Dropout(),
        nn.Dropout().eval(),
        nn.Linear(4, 2),
    )
    model, data = on(device, nn.Sequential(*layers), (torch.randn(16, 3), torch.randint(2, (16,))))
    model[1].weight.grad = torch.ones_like(model[1].weight)
    calls = io.StringIO()  # the probes would put a list back as it was

    def loss(outputs, targets):
        print(random.random(), np.random.rand(), torch.rand(1, device=device), file=calls)
        if fails and calls.getvalue().count("\n") == 10:
            raise KeyboardInterrupt
        return cross_entropy(outputs, targets)

    before = state(model, data, device)
    if fails:
        with pytest.raises(KeyboardInterrupt):
            measure(model, loss, data, 8)
    else:
        measure(model, loss, data, 8)
    torch.testing.assert_close(state(model, data, device), before, rtol=0, atol=0)


@pytest.mark.parametrize("context", ["no_grad", "inference_mode", "autocast"])
def test_the_callers_context_does_not_reach_the_probes(context, device):
    model, data = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)), (torch.randn(16, 3), torch.arange(16) % 2)
    moved, placed = on(device, model, data)
    with torch.autocast(device.type) if context == "autocast" else getattr(torch, context)():
        geometry = measure(moved, cross_entropy, tuple(tensor.clone() for tensor in placed), 4)
    assert_noise(geometry, example_gradients(model, cross_entropy, data), 1e-5)


# These switches are global and cannot all be put back as they began, so they get a process of their own.
SWITCHES = """
import torch
from torch import nn
from bench.probes import measure
from tests.probes.oracles import *

b = torch.backends
SWITCHES = b.cuda.matmul, b.cudnn.conv, b.cudnn.rnn, b.mkldnn.matmul, b.mkldnn.conv

def flags():
    found = [switch.fp32_precision for switch in SWITCHES]
    for getter in (torch.get_float32_matmul_precision, lambda: b.cuda.matmul.allow_tf32, lambda: b.cudnn.allow_tf32):
        try:
            found.append(getter())
        except RuntimeError:
            found.append("mixed")
    return found

def loss(outputs, targets):
    assert not {"tf32", "bf16"} & {switch.fp32_precision for switch in SWITCHES}, setting
    if "mixed" not in before[-1:]:
        with b.cudnn.flags(enabled=False):  # it raises if the older and the newer switches disagree
            pass
    return cross_entropy(outputs, targets)

torch.manual_seed(0)
model = nn.Sequential(nn.Conv2d(16, 16, 3), nn.Tanh(), nn.Flatten(), nn.Linear(64, 8))
data = torch.randn(32, 16, 4, 4), torch.randint(8, (32,))
moved, placed = on(DEVICE, model, data)
for setting in (
    "pass",
    "b.cuda.matmul.allow_tf32 = True",
    "torch.set_float32_matmul_precision('medium')",
    "torch.set_float32_matmul_precision('highest'); b.cudnn.allow_tf32 = False",
    "b.fp32_precision = 'tf32'",
    "b.cuda.matmul.fp32_precision = b.cudnn.conv.fp32_precision = 'tf32'",
):
    exec(setting)
    before = flags()
    assert_noise(measure(moved, loss, placed, 4, budget=1), example_gradients(model, cross_entropy, data), 1e-5)
    assert flags() == before, setting
"""


def test_reduced_precision_is_off_inside_and_restored_whichever_way_it_was_set(device):
    script = SWITCHES.replace("DEVICE", repr(device.type))
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_float32_adapters_on_a_frozen_half_precision_base_are_measured_under_ddp(monkeypatch):
    class Adapted(nn.Module):
        def __init__(self):
            super().__init__()
            self.base, self.adapter = nn.Linear(3, 2).bfloat16().requires_grad_(False), nn.Linear(3, 2)

        def forward(self, inputs):
            return self.base(inputs.to(self.base.weight.dtype)) + self.adapter(inputs)

    model, data = Adapted(), (torch.randn(20, 3), torch.randint(2, (20,)))
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    geometry = measure(model, cross_entropy, data, 4, curvature=False)
    assert_noise(geometry, example_gradients(model, cross_entropy, data))
    assert model.base.weight.dtype == torch.bfloat16


class Naming(nn.Linear):
    """Its first call sets a name. Only with `scale` other than 1 does the name change the loss."""

    def __init__(self, scale):
        super().__init__(3, 2)
        self.kind, self.scale = None, scale

    def forward(self, x):
        scale, self.kind = self.scale if self.kind else 1, "classes"
        return scale * super().forward(x)


@pytest.mark.parametrize("scale", [1, 2])
def test_a_name_that_the_first_call_sets_is_state_only_if_it_matters(scale):
    model, data = Naming(scale), (torch.randn(12, 3), torch.randint(2, (12,)))
    plain = nn.Linear(3, 2)
    plain.load_state_dict(model.state_dict())
    geometry = measure(
        model, cross_entropy, data, 4, curvature=False, extra=[lambda at: {"kept": at.objective.traits.stateful}]
    )
    assert geometry.metrics()["kept"] == (scale != 1)
    assert_noise(geometry, example_gradients(plain, cross_entropy, data))
    assert model.kind is None
