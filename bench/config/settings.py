"""What defines a run, as typed values. Hydra's config stops at the command and becomes these."""

import hashlib
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from bench.config.checks import read, require, typed
from bench.errors import InputError

CONF = Path(__file__).parents[1] / "conf"
PARTS = ("model", "data", "problem", "optim", "basis")
LOCATIONS = ("path", "root")  # where data lies is no part of a run: its fingerprint is

Config = dict[str, Any]  # keys and values as the command line gave them, not yet checked
Count = Annotated[int, Field(ge=0, lt=2**31)]
Share = Annotated[float, Field(ge=0, le=1)]
Folder = Annotated[Path | None, BeforeValidator(lambda text: Path(str(text)).expanduser() if text else None)]


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def member_identity(family: str, seed: int, lr: float | None) -> str:
    """The identity of the run with this seed and step size, in a family of runs that are otherwise the same."""
    return digest([family, seed, lr])


def is_builtin(target: str) -> bool:
    return target.startswith("bench.")


def with_item(held: Any, path: Sequence[str], value: Any) -> Any:
    """A copy of nested dicts and lists, with one item replaced. An item of a list goes by its index."""
    if not path:
        return value
    key, *rest = path
    if not isinstance(held, list):
        return {**held, key: with_item(held.get(key), rest, value)}
    return [with_item(item, rest, value) if index == int(key) else item for index, item in enumerate(held)]


@dataclass(frozen=True)
class Part:
    """A model, dataset, problem, optimizer, basis or probe: what builds it, and with which arguments."""

    name: str
    target: str
    options: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, group: str, name: str, keys: Config) -> "Part":
        options = {key: value for key, value in keys.items() if (group, key) != ("optim", "lr")}
        if missing := [key for key, value in options.items() if value == "???"]:
            raise InputError(f"{group}={name} needs {group}.{missing[0]}.")
        return cls(name, typed(f"{group}._target_", options.pop("_target_"), str), options)

    def __hash__(self) -> int:
        return hash(digest([self.target, self.options]))

    @property
    def builtin(self) -> bool:
        return is_builtin(self.target)

    def config(self) -> dict[str, Any]:
        return {"_target_": self.target, **self.options}


@dataclass(frozen=True)
class Probing:
    """What is measured, and when. bench/conf/probes/default.yaml explains each field."""

    gradient: bool = True
    noise: bool = True
    curvature: bool = True
    every: PositiveInt | None = None
    count: PositiveInt = 10
    spacing: Literal["even", "early"] = "even"
    examples: PositiveInt | None = None
    curvature_count: NonNegativeInt | None = None
    curvature_examples: PositiveInt | None = None
    gap: PositiveFloat = 0.05
    budget: PositiveInt = 2000
    warm: bool = False
    test: Literal["all", "ends"] = "all"
    save: Literal["ends", "all", "none"] = "ends"
    sharpness: bool = False
    preconditioned: bool = False
    layer_sharpness: bool = False
    frequency_groups: PositiveInt | None = None
    each_step: bool = False
    extra: dict[str, Part] = field(default_factory=dict, hash=False)  # the user's own probes, by name

    @classmethod
    def of(cls, keys: Config) -> "Probing":
        extra = {}
        for name, probe in typed("probes.extra", keys.get("extra") or {}, Config).items():
            if name.isidentifier() and isinstance(probe, dict) and "_target_" in probe:
                extra[name] = Part.of(f"probes.extra.{name}", name, probe)
            elif probe is not None:  # null switches it off
                raise InputError(f"Cannot read probes.extra.{name}. Write +probes.extra.mine._target_=module.function.")
        return read(cls, keys, "probes.", extra=extra)

    def config(self) -> dict[str, Any]:
        config = {key: value for key, value in asdict(self).items() if key != "extra"}
        return config | ({"extra": {name: part.config() for name, part in self.extra.items()}} if self.extra else {})

    @property
    def losses_only(self) -> bool:
        """Whether no probe takes a derivative."""
        hessian = self.curvature or self.sharpness or self.preconditioned or self.layer_sharpness
        return not (self.gradient or self.noise or hessian or self.extra)

    def steps(self, total: int) -> list[int]:
        """The measured steps, with 0 and the last."""
        if self.every:
            return sorted({*range(0, total, self.every), total})
        power = 2 if self.spacing == "early" else 1
        count = min(self.count, 2 * total + 1)  # enough to reach every step
        return sorted({round(total * (index / count) ** power) for index in range(count + 1)})

    def curvature_steps(self, total: int) -> list[int]:
        steps, count = self.steps(total), self.curvature_count
        if count is None or count > total:
            return steps
        wanted = [total * index / max(1, count) for index in range(count + 1)]
        return sorted({min(steps, key=lambda step: abs(step - near)) for near in wanted})


@dataclass(frozen=True)
class Schedule:
    """The factor on the step size, and the limit on the gradient's norm."""

    schedule: Literal["constant", "cosine", "inverse_sqrt"] = "constant"
    warmup: Count = 0
    floor: Share = 0.0
    clip: PositiveFloat | None = None

    def __post_init__(self) -> None:
        require(not self.floor or self.schedule != "constant", "floor", self.floor, "0 with schedule=constant")

    @property
    def constant(self) -> bool:
        return self.schedule == "constant" and not self.warmup

    def factor(self, step: int, total: int) -> float:
        """For the update that follows `step` earlier ones."""
        if step < self.warmup:
            return (step + 1) / self.warmup
        if self.schedule == "cosine":
            done = (step - self.warmup) / max(1, total - self.warmup)
            return self.floor + (1 - self.floor) * (1 + math.cos(math.pi * done)) / 2
        if self.schedule == "inverse_sqrt":
            return max(self.floor, math.sqrt(max(1, self.warmup) / (step + 1)))
        return 1.0


@dataclass(frozen=True)
class Injection:
    """Gaussian noise added to the gradient: equal on so many coordinates, with ‖σ‖₁ = κ·√(‖L‖₁·F) at the start."""

    kappa: PositiveFloat | None = None  # None: no noise
    coordinates: PositiveInt | None = None  # None: all


@dataclass(frozen=True)
class Settings:
    """Everything that a run's numbers depend on, but for the contents of its data and code.

    A run has either `model` and `data`, or `problem`.
    """

    model: Part | None
    data: Part | None
    optim: Part
    basis: Part
    lr: float | None
    seed: Count = 0
    steps: Count = 1000
    batch_size: Annotated[int, Field(gt=0, lt=2**31)] | Literal["full"] = 32
    sampling: Literal["replacement", "shuffle"] = "replacement"
    precision: Literal["float32", "float64", "tf32"] = "float32"
    schedule: Schedule = Schedule()
    probes: Probing = Probing()
    problem: Part | None = None
    noise: Injection = Injection()

    def __post_init__(self) -> None:
        if self.probes.each_step and self.batch_size != "full":
            raise InputError(
                f"probes.each_step=true needs batch_size=full: a batch of {self.batch_size} does not give F or ∇F. "
                "To measure them at every step anyway, use probes.every=1."
            )

    @classmethod
    def of(cls, config: Config) -> "Settings":
        """From the config of `bench.train`, with each value checked."""
        names = {group: name for group, name in config["choices"].items() if name != "none"}
        parts = {group: Part.of(group, names[group], config[group]) if group in names else None for group in PARTS}
        lr = typed(
            "optim.lr", config["optim"]["lr"], PositiveFloat | None if names["optim"] == "custom" else PositiveFloat
        )
        if config.get("examples") is not None:
            examples, size = typed("examples", config["examples"], PositiveInt), config["batch_size"]
            require(size != "full", "batch_size", size, "a number beside examples")
            config = config | {"steps": math.ceil(examples / typed("batch_size", size, PositiveInt))}
        noise, probes = read(Injection, config["noise"], "noise."), Probing.of(config["probes"])
        return read(cls, config, lr=lr, schedule=read(Schedule, config), probes=probes, noise=noise, **parts)

    def having(self, values: Mapping[str, float]) -> "Settings":
        """With these numbers for keys of the optimizer and the schedule, such as optim.betas.0 or warmup."""
        config = {"optim": self.optim.options | {"lr": self.lr}, **asdict(self.schedule)}
        for key, value in values.items():
            config = with_item(config, key.split("."), value)
        options = config.pop("optim")
        lr = options.pop("lr")
        return replace(self, lr=lr, optim=replace(self.optim, options=options), schedule=Schedule(**config))

    def words(self, keys: Iterable[str]) -> list[str]:
        """Such keys as a command line would set them. One item of a list stands for the whole list."""
        held = {f"optim.{name}": value for name, value in self.optim.options.items()} | asdict(self.schedule)
        names = dict.fromkeys(".".join(key.split(".")[:2]) for key in keys)
        return [f"{name}={held[name]}".replace(" ", "").replace("'", "") for name in names]

    @property
    def parts(self) -> dict[str, Part]:
        """By their groups, without those that the run does not have."""
        return {group: part for group in PARTS if (part := getattr(self, group))}

    @property
    def trusted(self) -> bool:
        """Whether the model or problem is one of ours. The tests have checked the probes' shortcuts on those, and the
        seed changes only their initial weights."""
        return not self.pretrained and any(part and part.builtin for part in (self.model, self.problem))

    @property
    def pretrained(self) -> bool:
        """Our own code then loads a stranger's, with its weights."""
        return bool(self.model and self.model.name == "pretrained")

    @property
    def workload(self) -> tuple[str, ...]:
        """The words that name what is trained: ("cnn", "digits"), or a problem's target, as in ("pkg.build",)."""
        return (self.problem.target,) if self.problem else tuple(p.name for p in (self.model, self.data) if p)

    def config(self, locations: bool = True) -> dict[str, Any]:
        """In the words of the command line: what config.yaml holds."""
        config: dict[str, Any] = {"choices": {group: part.name for group, part in self.parts.items()}}
        config |= {group: part.config() for group, part in self.parts.items()}
        config["optim"]["lr"] = self.lr
        if self.data and not locations:
            config["data"] = {key: value for key, value in config["data"].items() if key not in LOCATIONS}
        config |= {key: getattr(self, key) for key in ("seed", "steps", "batch_size", "sampling", "precision")}
        noise = {"noise": asdict(self.noise)} if self.noise.kappa else {}
        return config | asdict(self.schedule) | noise | {"probes": self.probes.config()}


@dataclass(frozen=True)
class Machine:
    """How runs are carried out. It changes their rounding at most, and is no part of their identity."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    compile: bool | Literal["auto"] = "auto"
    save_seconds: NonNegativeFloat = 10.0


@dataclass(frozen=True)
class Logger:
    """Where on W&B the results are shown."""

    entity: str | None
    project: str
    timeout: PositiveFloat = 60.0  # seconds

    def __post_init__(self) -> None:
        require(bool(self.project.strip()), "logger.project", repr(self.project), "a name")

    @classmethod
    def of(cls, config: Config) -> "Logger | None":
        return None if config["logger"]["name"] == "none" else read(cls, config["logger"], "logger.")


@dataclass(frozen=True)
class Output:
    """The keys that every training command has."""

    out: Folder
    overwrite: bool
    machine: Machine
    logger: Logger | None

    @classmethod
    def of(cls, config: Config) -> "Output":
        return read(cls, config, machine=read(Machine, config), logger=Logger.of(config))

    @property
    def root(self) -> Path:
        """The folder in or under which the results go."""
        return self.out or Path("runs")
