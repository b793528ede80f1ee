"""Find out what kind of function F is, and which shortcuts it bears, by comparing results.

The definition is `backward()` on the module's real parameters, on batches of the size that training uses. The probes
would rather work on copies of the weights and on larger chunks, and do so only where that gives the same gradient.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bench import progress
from bench.errors import InputError
from bench.probes import traits
from bench.probes.binding import nodes_of
from bench.probes.description import described, generators_in
from bench.probes.examples import Block, Items, is_random
from bench.probes.gradient import Gradient, added, averaged, piece_gradients
from bench.probes.isolation import generator_states, is_norm, is_norm_or_users, kept, uses_batch_statistics
from bench.probes.objective import Evaluation, Objective
from bench.probes.precision import Widened
from bench.state import equal

MOST_PIECES = 256


@dataclass(frozen=True)
class Trial:
    """What one forward and backward pass gave, and what else it did."""

    gradient: Gradient
    drew: bool  # whether it drew from a global random generator
    drew_privately: bool  # or from one of the model's own
    changed: bool  # whether it changed any state
    wrote: bool  # whether it wrote to its weights
    hidden: bool  # whether some state could not be put back
    leaked: bool  # whether it reached a real parameter, in spite of the copies


Term = tuple[Evaluation, list[Tensor]]  # one piece's loss and gradient
# Makes a pass over all of an objective's examples, and says whether the given test accepts its F and ∇F.
Pass = Callable[[Objective, Callable[[Gradient], bool]], bool]


@progress.stage("checking the model")
def examine(objective: Objective, known: Mapping[str, bool] | None = None, only_pass: Pass | None = None) -> Objective:
    """The objective with its traits. Call this outside `isolated`: it must see the modes that the model trains in.

    A caller that will take gradients in one pass only gives it as `only_pass`, to be checked in place of a trial one.
    That is made on the examples of the check, which may be fewer than all.
    """
    with nullcontext() if objective.trusted else objective.function.remembering():
        return _examined(objective, known, only_pass)


def _examined(objective: Objective, known: Mapping[str, bool] | None, only_pass: Pass | None = None) -> Objective:
    normalises = any(map(uses_batch_statistics, objective.function.module.modules()))
    found = dict(known or {})
    found["coupled"] = found.get("coupled") or normalises or not objective.examples.divisible
    fresh = replace(objective, traits=traits.Traits(**found))  # type: ignore[arg-type]
    if objective.trusted:
        return described(fresh.having(writes=False, products=True), fresh.examples.sample(traits.SAMPLE), normalises)
    cut_from_batches = objective.examples.arrived
    try:
        fresh, block, copies = _runnable(_with_fixed_examples(fresh))
        fresh = _checked_on_a_batch(fresh, block, copies)
        del copies
    except Exception:
        if not cut_from_batches:
            raise
        return _examined(objective.on(objective.examples.uncut()), known)
    fresh = described(fresh, block, normalises)
    fresh = _checked_on_all(fresh, only_pass) if known is None else fresh
    if fresh.traits.coupled and cut_from_batches and len(cut_from_batches[0]) <= objective.micro_batch:
        uncut = _examined(objective.on(objective.examples.uncut()), known)
        return uncut.having(caveats=fresh.traits.caveats)
    return fresh


def _with_fixed_examples(objective: Objective) -> Objective:
    block = objective.examples.sample(16)
    with kept(datasets=objective.examples.datasets()):
        random = isinstance(block, Items) and is_random(block.read)
    return replace(objective, examples=objective.examples.fixed(), augmented=True) if random else objective


def _runnable(objective: Objective) -> tuple[Objective, Block, Gradient]:
    """The first way in which the model runs at all, with a batch that it runs on and that batch's gradient."""
    usual = min(max(objective.micro_batch, traits.SAMPLE), traits.most_in_a_trial(objective))
    sizes = dict.fromkeys([usual, objective.micro_batch])
    failures = []
    for block in map(objective.examples.sample, sizes):
        for training in (False, True):
            for direct in dict.fromkeys([objective.traits.direct, True]):
                for widened, precise in ((True, True), (True, False), (False, True), (False, False)):
                    way = objective.having(training=training, direct=direct, precise=precise)
                    widening = Widened(way.dtype, way.home, way.device)
                    try:
                        trial = _trial(way, block, widening if widened else None)
                    except Exception as error:
                        failures.append(error)
                        continue
                    way = way.having(widened=widening.acted or way.home != way.device, random=trial.drew)
                    way = way.having(stateful=trial.changed, writes=trial.wrote, direct=direct or trial.leaked)
                    return way, block, trial.gradient
    raise failures[3]  # as the model is, with nothing of ours in the way


def _trial(objective: Objective, block: Block, widening: Widened | None = None) -> Trial:
    measured = {id(parameter) for name, parameter in objective.function.own().items() if name in objective.weights}
    with objective.function.kept() as state:
        with objective.probing():
            chunk, private = objective.read(block), generators_in(state)
            with objective.having(stateful=False).holding() as leaves:
                versions, before = [leaf._version for leaf in leaves.values()], generator_states(objective.home)
                with widening or objective.widening():
                    result = objective.forward(chunk, leaves)
                    drew = before != generator_states(objective.home)
                    reached = {id(getattr(node, "variable", None)) for node in nodes_of(result.loss)}
                    parts = result.parts()
                wrote = versions != [leaf._version for leaf in leaves.values()]
                wrote = wrote or not all(equal(leaf.detach(), objective.weights[name]) for name, leaf in leaves.items())
            drew_privately = private.changes()
        gradient = Gradient(float(result.loss.detach()), added(None, parts, 1, objective.dtype), chunk.size)
        if (changed := bool(state.changes())) and state.only_gained_text():
            # Hugging Face's classifiers name their kind of loss at the first call. That need not be undone each time.
            again = _trial(objective, block, widening)
            changed = again.changed or not _same(objective, again.gradient, gradient)
        return Trial(gradient, *map(bool, (drew, drew_privately, changed, wrote, state.hidden, reached & measured)))


def _checked_on_a_batch(tried: Objective, block: Block, copies: Gradient) -> Objective:
    """`copies` is the gradient that the trial gave."""
    objective = _in_its_mode(tried, block)
    first, part = block[:1], max(2, len(block) // 4)
    parts = [block[:part], block[part:]] if len(block) >= part + 2 else [block]
    split = [block] if objective.traits.coupled else [first, block[1:]] if 1 < len(block) <= traits.SAMPLE else parts
    if usual := objective is tried and _bears_all(objective, split, copies):
        objective = objective.having(products=True)
    elif not objective.traits.direct and not _copies_agree(objective, block):
        objective = objective.having(direct=True)
    if len(block) == 1:  # it may well take no other size
        return objective.having(coupled=objective.traits.coupled or len(objective.examples) > 1)
    if not objective.examples.divisible:
        return objective
    try:
        if objective.traits.coupled:
            _mean(objective, parts[-1:])
            return objective
        if not usual and (objective.traits.random or not _adds_up(objective, [block], parts)):
            return objective.having(coupled=True)
    except Exception:
        return objective.having(coupled=True, rigid=True)
    if usual and len(split[0]) == 1:
        return objective
    if len(parts) == 1 and not _adds_up(objective.having(doubles=True), [block], [first, block[1:]]):
        return objective.having(coupled=True)
    with suppress(Exception):
        if _same(objective, _mean(objective, [first]), _mean(objective.having(doubles=True), [first])):
            return objective
    return objective.having(doubles=True)


def _bears_all(objective: Objective, parts: Sequence[Block], copies: Gradient) -> bool:
    """One comparison that most models pass: copies of the weights on a whole batch, against the real parameters on its
    parts, with our products. Only where it fails must each of these differences be tried alone."""
    found = objective.traits
    if found.direct or found.widened or found.random or not objective.function.takes(objective.weights):
        return False
    try:
        return _same(objective, copies, _mean(objective.having(direct=True, products=True), parts))
    except Exception:
        return False


def _in_its_mode(objective: Objective, block: Block) -> Objective:
    """The user's layers stay in training mode if that gives another F, with no randomness in it."""
    module = objective.function.module
    if objective.traits.training or not any(
        m.training and is_norm_or_users(m) and not is_norm(m) for m in module.modules()
    ):
        return objective
    probed = _trial(objective, block)
    if probed.hidden:
        return objective
    for direct in dict.fromkeys([objective.traits.direct, True]):
        with suppress(Exception):
            way = objective.having(training=True, direct=direct)
            trained = _trial(way, block)
            steady = not (trained.drew or trained.drew_privately > probed.drew_privately)
            if steady and not _same(objective, trained.gradient, probed.gradient):
                return way.having(direct=direct or trained.leaked, stateful=trained.changed, writes=trained.wrote)
            break
    return objective


def _copies_agree(objective: Objective, block: Block) -> bool:
    """With the real parameters, in their own precision and on their own device."""
    own = objective.function.own()
    weights, constants = (
        {name: tensor.to(own[name]) for name, tensor in group.items()}
        for group in (objective.weights, objective.constants)
    )
    if not objective.function.takes(objective.weights):
        objective = objective.having(widened=False, precise=False)
    as_it_is = replace(objective, weights=weights, constants=constants)
    try:
        plain = _mean(as_it_is.having(direct=True), [block], _first)
    except Exception:  # it runs only under the caller's autocast, for one
        as_it_is, plain = objective.having(widened=True), None
    with suppress(Exception):
        plain = plain or _mean(as_it_is.having(direct=True), [block], _first)
    try:
        return plain is None or _same(objective, _mean(as_it_is, [block], _first), plain, 10 * _eps(as_it_is))
    except Exception:
        return False


def _checked_on_all(objective: Objective, only_pass: Pass | None = None) -> Objective:
    """A rare class may be weighted, or a rare branch may reach a real parameter, and one batch would not show it."""
    sample = objective.on(objective.examples.at_most(traits.MOST_IN_A_PASS))
    count, found = len(sample.examples), objective.traits
    size = max(min(objective.micro_batch, count // 2, found.chunk_size(sample)), count // MOST_PIECES, 1)
    large = list(found.pieces(sample))
    small = large if found.coupled else list(sample.examples.shuffled(seed=1).pieces(size))
    real = sample.having(direct=True, channels_last=False) if sample.function.takes(sample.weights) else sample
    masses: set[float] = set()

    def noted(term: Term) -> Term:
        masses.update(term[0].masses.unique().tolist())
        return term

    plain = _mean(real, small, lambda terms, dtype: averaged(map(noted, terms), dtype))
    objective = objective.having(uneven=found.uneven or len(masses) > 1)
    if only_pass and only_pass(objective.on(sample.examples), lambda fast: _same(sample, fast, plain)):
        return objective
    if _same(sample, _mean(sample, large), plain):
        return objective
    if not _same(sample, _mean(sample, small), plain):
        return _checked_on_all(objective.having(direct=True, **traits.PLAIN_KERNELS))
    if found.coupled or _adds_up(sample, large, small):
        return objective
    return objective.having(coupled=True, doubles=False, caveats=(traits.COUPLED, *found.caveats))


def _adds_up(objective: Objective, whole: Sequence[Block], parts: Sequence[Block]) -> bool:
    """Whether two splits of the same examples give one F and ∇F. At the start, F alone may be the same for any."""
    if _same(objective, _mean(objective, parts), _mean(objective, whole)):
        return True
    try:  # rounding can move an example across a kink, and it is all there is to a gradient near a minimum
        wide = objective.in_float64()
        return _same(wide, _mean(wide, parts), _mean(wide, whole))
    except Exception:
        return False


def _mean(objective: Objective, pieces: Sequence[Block], reduce: Callable[..., Gradient] = averaged) -> Gradient:
    with objective.isolated(), progress.stage("gradient", sum(map(len, pieces)), "examples"):
        try:
            return reduce(piece_gradients(objective, pieces), objective.dtype)
        except InputError:
            if any(result.mass for result, _ in piece_gradients(objective, pieces)):
                raise
            return Gradient(0.0, torch.zeros(objective.layout.dimension, device=objective.device), 0)  # all ignored


def _first(terms: Iterator[Term], dtype: torch.dtype) -> Gradient:
    """One piece's, on the CPU: the device that it comes from may have no float64."""
    result, parts = next(terms)
    return Gradient(float(result.loss.detach()), torch.cat([p.flatten() for p in parts]).cpu(), len(result.masses))


def _eps(objective: Objective) -> float:
    return max(torch.finfo(weight.dtype).eps for weight in objective.weights.values())


def _same(objective: Objective, found: Gradient, expected: Gradient, tolerance: float = 0.0) -> bool:
    if abs(found.loss - expected.loss) > max(tolerance, 1e-4) * abs(expected.loss) + 1e-12:
        return False
    return not objective.layout.differing(found.vector, expected.vector, max(tolerance, 1e-3), 1e-12)
