"""The kinds of run that an arm has, and the names under which they and its record are filed."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from functools import partial

from bench.config.identity import family
from bench.config.settings import Probing, Settings, digest
from bench.engine.assembly import SGD
from bench.experiment.design import Arm, Protocol
from bench.experiment.search import draws, starting_rates
from bench.results.files import slug

FINER = 4  # times as many checkpoints in a comparison as in tuning
RACE_CHECKPOINTS = 10

Kind = Callable[[Settings, Protocol], Settings]  # gives a run the probes that its purpose needs


def for_tuning(settings: Settings, protocol: Protocol) -> Settings:
    """Tuning needs only the loss, and the gradient if a rule tunes for it."""
    names = ("every", "count", "spacing", "examples", "test", "each_step")
    kept = {name: getattr(settings.probes, name) for name in names}
    probes = Probing(gradient="gradient" in protocol.rules, noise=False, curvature=False, save="none", **kept)
    return replace(settings, probes=probes)


def for_comparison(settings: Settings, protocol: Protocol, test_curves: bool) -> Settings:
    """For the comparison, whose outcomes are read off the curves and not only off their ends."""
    probes = for_tuning(settings, protocol).probes
    if not probes.each_step:
        finer = {"every": max(1, probes.every // FINER)} if probes.every else {"count": probes.count * FINER}
        probes = replace(probes, **finer)  # type: ignore[arg-type]
    return replace(settings, probes=replace(probes, test="all") if test_curves else probes)


def for_race(settings: Settings, protocol: Protocol) -> Settings:
    probes = Probing(gradient=False, noise=False, curvature=False, save="none", test="ends", count=RACE_CHECKPOINTS)
    probes = replace(probes, spacing="early", examples=settings.probes.examples)
    return replace(settings, steps=min(protocol.race or settings.steps, settings.steps), probes=probes)


def at_start(settings: Settings) -> Settings:
    """The initial weights alone, with every probe. They are the same for every optimizer."""
    return replace(settings, steps=0, optim=SGD, lr=1.0)


def family_name(settings: Settings) -> str:
    """Runs are filed by what they are and not by the study's names, so renaming or adding repeats nothing."""
    words = "-".join([*settings.workload, settings.basis.name, settings.optim.name])
    return f"{slug(words)[:80]}-{family(settings)[:10]}"


def families(arm: Arm, protocol: Protocol) -> set[str]:
    """Every family in which the arm may have runs."""
    kinds: list[Kind] = [for_tuning, partial(for_comparison, test_curves=arm.test_curves)]
    kinds += [for_race] * bool(protocol.race)
    variants = [arm.settings, *variants_of(arm, protocol).values()]
    runs = [kind(settings, protocol) for settings in variants for kind in kinds]
    return set(map(family_name, [*runs, *([at_start(arm.settings)] if arm.extra else variants)]))


def variants_of(arm: Arm, protocol: Protocol) -> Mapping[str, Settings]:
    """All that its trials differ in, but for the step size."""
    return {draw.variant: draw.settings for draw in draws(arm, protocol)} if protocol.budget else arm.variants


def record_name(arm: Arm, protocol: Protocol, path: bool) -> str:
    """The family of the arm's first runs, and a suffix that changes with anything that could change its record."""
    probed = path or arm.extra  # the probes size the extra coordinates
    variants = {words: [family(s if probed else for_tuning(s, protocol)), s.lr] for words, s in arm.variants.items()}
    rest = [{key: value for key, value in asdict(replace(arm, variants={})).items() if key != "optimizer"}]
    rest += [asdict(protocol) | {"path": path, "order": [*arm.ranges, *arm.variants]}]  # it decides a budget's draws
    first = (
        for_tuning(arm.settings, protocol) if is_tuned(arm) else for_comparison(arm.settings, protocol, arm.test_curves)
    )
    return f"{family_name(first)}-{digest([variants, *rest])[:10]}"


def is_tuned(arm: Arm) -> bool:
    """Whether there is anything to choose."""
    return bool(arm.ranges or starting_rates(arm)) or len(arm.variants) * len(arm.rates or [None]) > 1
