"""From a condition's keys and the optimizers' lines to its arms."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace

from bench.config.checks import read, require, suggestion, typed
from bench.config.overrides import Axis, combinations, configure
from bench.config.settings import Settings
from bench.config.study_lines import Keys, swept, within
from bench.errors import InputError
from bench.experiment.design import STEP_SIZE, Arm, Extra, Range


def arms_of(place: str, keys: Keys, optimizers: Mapping[str, Sequence[Axis]]) -> tuple[Arm, ...]:
    """A dial's `optim.*` keys go to the optimizers that have them, and its `extra.*` keys add coordinates."""
    optim, extra = ({k: v for k, v in keys.items() if k.startswith(group)} for group in ("optim.", "extra"))
    keys = {key: value for key, value in keys.items() if key not in optim | extra}
    arms, unused = [], set(optim)
    for name, axes in optimizers.items():
        arm = _arm(place, name, keys, axes)
        if own := [Axis(k, (v,)) for k, v in optim.items() if k.removeprefix("optim.") in arm.settings.optim.options]:
            arm = _arm(place, name, keys, [*{axis.key: axis for axis in (*axes, *own)}.values()])
            unused -= {axis.key for axis in own}
        with within(f"{place}, with {name}"):
            arms.append(_with_extra(arm, extra) if extra else arm)
    if unused:
        raise InputError(f"In {place}: no optimizer has the key {unused.pop()}.")
    return tuple(arms)


def _with_extra(arm: Arm, keys: Keys) -> Arm:
    known, settings = [f"extra.{field.name}" for field in fields(Extra)], arm.settings
    for key in keys.keys() - known:
        raise InputError(f"Unknown key '{key}'.{suggestion(key, known)}")
    if "extra.curvature" not in keys:
        raise InputError("extra coordinates need extra.curvature.")
    defaults = {field.name: field.default for field in fields(Extra)}
    extra = read(Extra, defaults | {key.removeprefix("extra."): value for key, value in keys.items()}, "extra.")
    require(extra.curvature <= extra.coordinates, "extra.curvature", extra.curvature, "at most extra.coordinates")
    if arm.method not in ("sgd", "adagrad"):
        raise InputError(
            "extra coordinates need SGD or AdaGrad as the paper states them, with no schedule or clipping."
        )
    if not settings.probes.each_step or settings.noise.kappa:
        raise InputError("extra coordinates need batch_size=full and probes.each_step=true, with no injected noise.")
    if not (settings.probes.gradient and settings.probes.curvature):
        raise InputError("extra coordinates are sized by the probes, and need probes.gradient and probes.curvature.")
    return replace(arm, extra=extra)


def _arm(workload: str, name: str, keys: Keys, axes: Sequence[Axis]) -> Arm:
    values = {axis.key: axis.values for axis in axes}
    ranges = {axis.key: axis.values[0] for axis in axes if isinstance(axis.values[0], Range)}
    axes = [Axis(a.key, (ranges[a.key].at(0),)) if a.key in ranges else a for a in axes if a.key != "tune"]
    axes = [axis for axis in axes if axis.key != STEP_SIZE]
    with within(f"optimizers, {name}"):
        if "optim" not in values:
            raise InputError("say which one, as in optim=adam.")
        if "tune" in values and ("optim.lr" in values or len(values["tune"]) > 1):
            raise InputError("give tune one value, and leave it out beside optim.lr, which fixes the step sizes.")
        tuned = typed("tune", values.get("tune", [True])[0], bool)
        for key in ranges.keys() - {"warmup", "floor", "clip"}:
            if not key.startswith("optim.") or key == "optim._target_":
                raise InputError(f"{key} takes no number, so it can have no range.")
        if not tuned and len(values["optim"]) > 1:
            raise InputError("tune=false keeps one optimizer's default step size. Give each a line of its own.")
    with within(f"{workload}, with {name}"):
        variants = {swept("", axes, own): _settings(keys | own) for own in combinations(axes)}
        first = keys | next(combinations(axes))
        for place in (0, 1) if ranges else ():
            _settings(first | {key: own.at(place) for key, own in ranges.items()})
        listed = () if STEP_SIZE in ranges else values.get(STEP_SIZE, ())
        rates = tuple(_settings(first | {STEP_SIZE: lr}).lr for lr in listed)
    fixed = rates or (None if tuned else (_settings(first).lr,))
    return Arm(name, variants, fixed, ranges=ranges, test_curves="probes.test" not in keys)


def _settings(keys: Keys) -> Settings:
    settings = Settings.of(configure("train", {"probes.test": "ends"} | keys))
    require(settings.steps > 0, "steps", settings.steps, "positive in a study")
    return settings
