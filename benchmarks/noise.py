"""σ through `measure`, with all its checks: beside BackPACK's Variance, one plain gradient, or plain minibatches.

All in float32. A pretrained model runs in a process of its own, so that its peak memory is its own.
"""

import copy
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.engine.assembly import build_task
from bench.engine.process import keep_freed_memory
from bench.probes import measure
from bench.probes.gradient import norms
from bench.probes.isolation import tensor_float
from bench.probes.noise import MINIBATCHES
from bench.problem import Problem
from benchmarks.setting import WORKLOADS, Row, Setting, apart

# Each workload with its examples on a CPU, and on a GPU.
SMALL = (("MLP", 1024, 1024), ("MLP", 60_000, 60_000), ("CNN", 2048, 60_000), ("GPT", 2048, 16_384))
CHUNKS = {False: (32, 128, 512, 2048, 16_384), True: (1024, 4096, 16_384)}  # the rival gets the best of these
PRETRAINED = "distilbert/distilgpt2"


def cross_entropy(outputs: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(outputs.flatten(0, -2), targets.flatten())


def rows(setting: Setting) -> Iterator[Row]:
    for name, *counts in SMALL:
        if setting.wants(work := f"σ, {name}, {counts[setting.gpu]:,} examples"):
            yield _small(setting, work, name, counts[setting.gpu])
    for padded in (False, True):
        if setting.wants(
            work := f"σ, distilgpt2, 16 sequences of {'8 to 32 tokens, padded' if padded else '32 tokens'}"
        ):
            yield apart(_pretrained, setting, work, padded)
    if setting.wants(work := "σ, ResNet-18 with BatchNorm, 128 images"):
        yield _normalised(setting, work)


def _small(setting: Setting, work: str, name: str, count: int) -> Row:
    task = build_task(setting.settings(WORKLOADS[name]), setting.device)
    data = tuple(tensor[:count] for tensor in task.problem.train)
    make = _gradient if name == "GPT" else _backpack
    chunks = {min(count, chunk) for chunk in CHUNKS[setting.gpu] if count <= 512 * chunk}  # more are never the best
    rivals = [make(task.model, data, chunk) for chunk in chunks]
    with tensor_float(False), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        ours = partial(measure, task.model, cross_entropy, data, 128, curvature=False)
        seconds, *theirs = setting.race(ours, *rivals, repeats=5 if name == "MLP" else 3)
    return Row(work, seconds, "one gradient" if name == "GPT" else "BackPACK Variance", min(theirs), "ms")


def _pretrained(setting: Setting, work: str, padded: bool) -> Row:
    from transformers import AutoModelForCausalLM, AutoTokenizer, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    keep_freed_memory()
    model = AutoModelForCausalLM.from_pretrained(PRETRAINED).to(setting.device)
    text = " ".join(topics["execmodel"].split())[:4000]
    tokens = torch.tensor(AutoTokenizer.from_pretrained(PRETRAINED)(text)["input_ids"][:512]).view(16, 32)
    lengths = torch.randint(8, 33, (16, 1), generator=torch.Generator().manual_seed(0)) if padded else 32
    mask = (torch.arange(32) < lengths).expand(16, 32)
    batch = {"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens.masked_fill(~mask, -100)}
    batch = {name: tensor.to(setting.device) for name, tensor in batch.items()}
    problem = Problem(model, batch, lambda model, batch: model(**batch).loss)

    def gradient() -> None:
        problem.loss(model, batch).backward()
        model.zero_grad()

    ours = partial(measure, problem, batch_size=16, curvature=False)
    error = ours().findings.get("noise/error")
    peak = setting.peak()
    with tensor_float(False):
        seconds, theirs = setting.race(ours, gradient, repeats=3)
    note = f"{seconds / theirs:.1f} gradients, {peak:.1f} GB" + (f", noise/error {error:.1%}" if error else "")
    return Row(work, seconds, "one gradient", theirs, note=note)


def _normalised(setting: Setting, work: str) -> Row:
    """The rival's figures are the reference for ours."""
    task = build_task(setting.settings(f"{WORKLOADS['ResNet-18']} data.subset=128"), setting.device)
    model, (images, labels), found = task.model, task.problem.train, {}

    def ours() -> None:
        found.update(measure(model, cross_entropy, (images, labels), 32, curvature=False).metrics())

    def minibatches() -> None:
        weights = list(model.parameters())
        sums, squares = ([torch.zeros_like(weight) for weight in weights] for _ in range(2))
        for chosen in torch.randint(128, (MINIBATCHES, 32), generator=torch.Generator().manual_seed(1)):
            parts = torch.autograd.grad(cross_entropy(model(images[chosen]), labels[chosen]), weights)
            torch._foreach_add_(sums, parts)
            torch._foreach_addcmul_(squares, parts, parts)
        first, second = (torch.cat([part.flatten() for part in parts]) for parts in (sums, squares))
        found.update(norms("plain", ((second - first**2 / MINIBATCHES).clamp(min=0) / (MINIBATCHES - 1)).sqrt()))

    (seconds,) = setting.race(ours, repeats=3)
    with tensor_float(False):
        theirs = setting.seconds(minibatches)
    l1, phi = (found[f"noise/{name}"] / found[f"plain/{name}"] - 1 for name in ("l1", "phi"))
    note = f"{found['noise/minibatches']} minibatches; ‖σ‖₁ {l1:+.1%}, φ(σ) {phi:+.1%}"
    return Row(work, seconds, f"{MINIBATCHES} plain minibatches", theirs, note=note)


def _gradient(model: nn.Module, data: tuple[Tensor, ...], chunk: int) -> Callable[[], None]:
    def work() -> None:
        model.zero_grad()
        for inputs, targets in zip(*(tensor.split(chunk) for tensor in data), strict=True):
            cross_entropy(model(inputs), targets).backward()

    return work


def _backpack(model: nn.Module, data: tuple[Tensor, ...], chunk: int) -> Callable[[], None]:
    from backpack import backpack, extend, extensions

    model = extend(nn.Sequential(*copy.deepcopy(model).children()))
    loss = extend(nn.CrossEntropyLoss(reduction="sum"))

    def work() -> None:
        totals = [torch.zeros_like(p) for p in model.parameters()]
        for inputs, targets in zip(*(tensor.split(chunk) for tensor in data), strict=True):
            model.zero_grad()
            with backpack(extensions.Variance()):
                loss(model(inputs), targets).backward()
            for total, parameter in zip(totals, model.parameters(), strict=True):
                total += parameter.variance  # type: ignore[attr-defined]

    return work
