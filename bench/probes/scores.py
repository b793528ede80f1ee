"""The loss and other scores over a whole split, with no gradient."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import product
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from bench.errors import InputError
from bench.probes.batch import map_tensors
from bench.probes.criterion import PreciseLoss
from bench.probes.examples import Examples
from bench.probes.fast.matrices import PRODUCTS
from bench.probes.objective import Chunk, Objective
from bench.probes.traits import BATCH_NORM
from bench.problem import Scores

if TYPE_CHECKING:
    from bench.probes.snapshot import Findings, Snapshot

WHOLE_BYTES = 2**31  # of the activations that a gradient would keep. Scoring holds only a few layers' at a time


def training_loss(at: Snapshot) -> Findings:
    """F on the whole training set, even where the gradient is from a part of it."""
    return at.losses()


def held_out_scores(at: Snapshot) -> Findings:
    return {f"{split}/{name}": value for split in at.held_out for name, value in at.losses(split).items()}


@dataclass(frozen=True)
class Means:
    """The loss and the scores over some examples."""

    values: dict[str, float]
    examples: int
    even: bool  # whether every example counted alike
    no_means: tuple[str, ...] = ()  # scores that have no value, since they depend on how the examples are divided


@dataclass(frozen=True)
class Terms:
    """The means over one chunk."""

    values: dict[str, float]
    size: int
    masses: Tensor  # (examples,) their counted labels


def means_over(objective: Objective, held_out: Examples | None, scores: Scores | None) -> Means:
    """Over held-out examples in evaluation mode, or else over the training examples in F's mode."""
    # Only F was tried on copies of the weights. A score, or another mode, may reach the real ones.
    if (scores or held_out) and not objective.trusted and objective.function.takes(objective.weights):
        objective = objective.having(direct=True)
    objective, found = objective.on(held_out or objective.examples), objective.traits
    # Nor were they tried with a loss in float64, or on a lone last example. Some losses work in training mode alone.
    modes = (False,) if held_out is None else (True, False) if found.training else (True,)
    ways = dict.fromkeys(product(modes, (found.precise, False), (found.doubles, True)))
    failures = {}
    for way in ways:
        evaluating, precise, doubles = way
        try:
            tried = objective.having(precise=precise, doubles=doubles, products=precise and found.products)
            return _means(tried, scores, held_out=evaluating)
        except Exception as error:
            failures[way] = error
    raise failures[modes[0], False, found.doubles]  # with nothing of ours in the way


def may_be_no_mean(scores: Scores | None) -> bool:
    """Whether these are a user's scores, among which may be one such as F1, which chunks do not add up to."""
    return scores is not None and not getattr(scores, "__module__", "").startswith("bench.")


def _means(objective: Objective, scores: Scores | None, held_out: bool) -> Means:
    """A user's held-out scores get the whole split in one batch, where it fits."""
    traits, examples = objective.traits, objective.examples
    unknown = held_out and may_be_no_mean(scores)
    joins = len(examples.blocks) == 1 and examples.divisible and not traits.rigid
    if not (unknown and joins and len(examples) * traits.example_bytes <= WHOLE_BYTES):
        return _chunked(objective, scores, held_out, unknown and not traits.random)
    (whole,) = _terms_of(objective, scores, held_out, whole=True)
    if not traits.coupled:
        return Means(whole.values, whole.size, len(whole.masses.unique()) == 1)
    minibatches = _chunked(objective, None, held_out, False)  # F is their mean loss
    return replace(minibatches, values=whole.values | minibatches.values)


def _chunked(objective: Objective, scores: Scores | None, held_out: bool, doubted: bool) -> Means:
    """Where examples count unequally, a score may be a mean over examples or over counted labels.

    It is taken for the second if that gives the same total on other chunks, and the first does not. A `doubted` score
    that is neither has no value.
    """
    terms = _terms_of(objective, scores, held_out)
    even = len(torch.cat([term.masses for term in terms]).unique()) == 1
    by_example, by_label = _totals(terms)
    values, no_means = by_example | {"loss": by_label["loss"]}, []
    if (doubted or not even) and len(terms) > 1 and by_label.keys() - {"loss"}:
        again = _totals(_terms_of(objective.on(objective.examples.shuffled(seed=1)), scores, held_out, copies=2))
        for name in sorted(by_label.keys() - {"loss"}):
            by_size = abs(again[0].get(name, math.nan) - by_example[name])
            by_mass = abs(again[1].get(name, math.nan) - by_label[name])
            if by_mass <= 1e-5 * abs(by_label[name]) and not by_size < by_mass:
                values[name] = by_label[name]
            elif doubted and not objective.traits.rigid and by_size > 1e-3 * abs(by_example[name]):
                values[name] = math.nan
                no_means.append(name)
    return Means(values, sum(term.size for term in terms), even, tuple(no_means))


def _totals(terms: list[Terms]) -> tuple[dict[str, float], dict[str, float]]:
    """Each mean with the chunks weighted by their examples, and by their counted labels."""

    def mean(name: str, weights: list[float]) -> float:
        pairs = [(w, term.values[name]) for w, term in zip(weights, terms, strict=True) if w and name in term.values]
        return sum(w * value for w, value in pairs) / sum(w for w, _ in pairs) if pairs else math.nan

    names = dict.fromkeys(name for term in terms for name in term.values)
    sizes, masses = [float(term.size) for term in terms], [float(term.masses.sum()) for term in terms]
    return {name: mean(name, sizes) for name in names}, {name: mean(name, masses) for name in names}


def _terms_of(
    objective: Objective, scores: Scores | None, held_out: bool, copies: int = 1, whole: bool = False
) -> list[Terms]:
    """`copies` makes the chunks smaller, where their size is free."""
    traits = objective.traits
    pieces = traits.pieces(objective, copies=copies)
    if whole:
        pieces = objective.examples.pieces(len(objective.examples))
    elif held_out and traits.coupled and not traits.rigid:  # no example is left out
        pieces = objective.examples.pieces(objective.micro_batch)
        if objective.trusted and BATCH_NORM in traits.caveats:  # in evaluation mode, it takes chunks of any size
            pieces = objective.having(coupled=False).traits.pieces(objective)
    with ExitStack() as stack:
        if held_out:
            objective = stack.enter_context(_in_evaluation_mode(objective))
        else:
            stack.enter_context(objective.isolated())
        stack.enter_context(torch.set_grad_enabled(traits.differentiates))
        return [_terms(objective, objective.read(piece, index), scores) for index, piece in enumerate(pieces)]


@contextmanager
def _in_evaluation_mode(objective: Objective) -> Iterator[Objective]:
    """As after `model.eval()`. A layer's own `train` method may set flags, fill a cache or merge weights."""
    module = objective.function.module
    usual = all(type(m).train is nn.Module.train and type(m).eval is nn.Module.eval for m in module.modules())
    with objective.isolated(lambda layer: not usual), ExitStack() as stack:
        if not usual:
            for layer in module.modules():
                stack.callback(setattr, layer, "training", layer.training)
            constants = {name: tensor.clone() for name, tensor in objective.constants.items()}
            with objective.at(objective.weights, constants).having(stateful=False).holding():
                module.eval()
                now = {name: tensor.detach().clone() for name, tensor in objective.function.own().items()}
            groups = objective.weights, constants
            objective = objective.at(*({name: now.get(name, old) for name, old in g.items()} for g in groups))
        yield objective


def _terms(objective: Objective, chunk: Chunk, scores: Scores | None) -> Terms:
    """Scores that include a `loss` save the forward pass for it."""
    found: Mapping[str, Any] = {}
    precise = PreciseLoss(objective.traits.precise)
    if scores:
        kernels = replace(objective.traits, channels_last=False).kernels(PRODUCTS)  # a score may need the usual layout
        with objective.holding(seed=chunk.seed), objective.widening(), kernels, precise:
            found = scores(objective.function.module, map_tensors(torch.clone, chunk.batch))
            if not isinstance(found, Mapping) or any(torch.as_tensor(value).numel() != 1 for value in found.values()):
                raise InputError("scores must return a dict with one number for each name.")
            found = {name: _number(value) for name, value in found.items()}  # one may be a weight, which is put back
    if "loss" in found:
        return Terms(dict(found), chunk.size, precise.masses(chunk.rows)[: chunk.size])
    with objective.evaluating(chunk, objective.traits.kernels(PRODUCTS)) as result:
        return Terms({"loss": _number(result.loss), **found}, chunk.size, result.masses)


def _number(value: Any) -> float:
    return float(value.detach() if isinstance(value, Tensor) else value)
