"""Save runs in progress, stop them when asked to, and take them up again."""

import sys
import time
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor, nn

from bench import signals
from bench.callbacks.recorder import Recorder
from bench.engine.optimizers import rule_of
from bench.engine.stacking import axis_of, batched
from bench.engine.task import Task, Trainee
from bench.results.checkpoints import is_plain, read_checkpoint, write_checkpoint
from bench.state import ATOMS, State, underlying

SAVING_SHARE = 0.05  # of the time, at most
UNSAVED = "The model or the optimizer holds objects that cannot be saved safely. If stopped, this run starts again."
CONTAINERS: dict[str, Any] = {kind.__name__: kind for kind in (dict, OrderedDict, defaultdict, list, set, deque, tuple)}


class Saver(Callback):
    """It goes after the probes, and is made before step 0. Lightning's own checkpoints would miss most state."""

    def __init__(
        self, module: Trainee, recorder: Recorder, path: Path, key: str, seconds: float, advanced: Callable[[int], None]
    ) -> None:
        self.module, self.recorder, self.path, self.key = module, recorder, path, key
        self.seconds, self.advanced, self.warned = seconds, advanced, False
        self.start, self.next_save = module.state(), time.monotonic() + seconds

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self.advanced(self.module.steps_done)
        signals.check()
        if all(record.diverged for record in self.recorder.records):
            trainer.should_stop = True
        elif time.monotonic() >= self.next_save:
            self.save()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        # Both come only between steps. Lightning raises SystemExit itself when it sees SIGTERM first.
        if isinstance(exception, (signals.Interrupted, SystemExit)):
            self.save()

    def save(self) -> None:
        """State that cannot be stored safely is not stored: the run then starts again, and gives the same result."""
        began = time.monotonic()
        saved = {"cohort": self.key, "step": self.module.steps_done, "journal": self.recorder.state()}
        saved["extra_gradients"] = self.module.extra_gradients
        if (changes := changes_since(self.start)) and is_plain(saved):
            write_checkpoint(self.path, saved | {"tensors": self.module.tensors(), "changes": changes})
        elif not self.warned:
            self.warned = True
            print(f"Warning: {UNSAVED}", file=sys.stderr)
        for record in self.recorder.records:
            record.write_tables()
        self.next_save = time.monotonic() + max(self.seconds, (time.monotonic() - began) / SAVING_SHARE)

    def restore(self) -> None:
        if not self.path.exists() or (saved := read_checkpoint(self.path))["cohort"] != self.key:
            return
        uncounted = "extra_gradients" not in saved  # an older save. Only a stranger's optimizer, alone, can have any.
        if uncounted and isinstance(self.module, Task) and not rule_of(self.module.optim):
            return
        if self.start.places and not apply_changes(self.start, saved["changes"]):
            return
        self.module.steps_done, self.module.extra_gradients = saved["step"], saved.get("extra_gradients", 0)
        self.recorder.restore(saved["journal"])
        for name, tensor in self.module.tensors().items():
            tensor.copy_(saved["tensors"][name])


def changes_since(start: State) -> dict[str, Any] | None:
    """What has changed, as tensors and plain values. None if that is not possible, as for an object of a new class."""
    encoder = _Encoder(start)
    try:
        places = {n: encoder.items(p.read(), p.by_value) for n, p in enumerate(start.places) if p.changed}
    except TypeError:
        return None
    return None if start.iterators else {"paths": [p.path for p in start.places], "places": places, "new": encoder.new}


def apply_changes(start: State, changes: dict[str, Any]) -> bool:
    """To the State of a fresh build. False, with nothing changed, if that build has another structure."""
    if changes["paths"] != [place.path for place in start.places]:
        return False
    decoder = _Decoder(start, changes["new"])
    for number, items in changes["places"].items():
        start.places[number].write([decoder.value(item) for item in items])
    return True


class _Encoder:
    """A value is itself, or (kind, index): an object that the start had, its id, or an entry in the table `new`."""

    def __init__(self, start: State) -> None:
        self.start = start
        self.new: list[Any] = []
        self.seen: dict[int, tuple[int, Any]] = {}  # it keeps the values alive, so that no id comes twice
        dense = (value for value in start.objects if isinstance(value, Tensor) and underlying(value) is value)
        self.memories = {t.untyped_storage().data_ptr() for t in dense if t.layout == torch.strided} - {0}

    def items(self, values: Any, copies: bool = False) -> list[Any]:
        return [self.value(value, copies) for value in values]

    def value(self, value: Any, copy: bool = False) -> Any:
        if type(value) is int and value in self.start.numbers:  # some optimizers file their state under id(p)
            return "id", self.start.numbers[value]
        if type(value) in ATOMS and is_plain(value):
            return [value]
        if id(value) in self.start.numbers and not copy:
            return "known", self.start.numbers[id(value)]
        if id(value) not in self.seen:
            self.seen[id(value)] = len(self.new), value
            self.new.append(None)
            self.new[self.seen[id(value)][0]] = self._entry(value, copy)
        return "new", self.seen[id(value)][0]

    def _entry(self, value: Any, copy: bool) -> tuple[Any, ...]:
        if isinstance(value, Tensor):
            plain = underlying(value).detach()
            if copy:
                plain = plain.clone()
            elif plain.layout == torch.strided and plain.untyped_storage().data_ptr() in self.memories:
                raise TypeError  # a view of an older tensor would come back as a copy
            return "tensor", plain, str(plain.device), axis_of(value), isinstance(value, nn.Parameter)
        if isinstance(value, (torch.device, bytes)):
            return ("bytes", list(value)) if isinstance(value, bytes) else ("device", value.type)
        if isinstance(value, (np.ndarray, np.number, np.bool_)) and not value.dtype.hasobject:
            return "numpy", value.tolist(), value.dtype.str, value.shape if isinstance(value, np.ndarray) else None
        if CONTAINERS.get(type(value).__name__) is not type(value):
            raise TypeError
        factory = getattr(value, "default_factory", None)
        if factory not in (None, dict, list):
            raise TypeError
        items = [part for pair in value.items() for part in pair] if isinstance(value, dict) else value
        return type(value).__name__, self.items(items), factory and factory.__name__, getattr(value, "maxlen", None)


class _Decoder:
    def __init__(self, start: State, new: list[Any]) -> None:
        self.start, self.new = start, new
        self.made: dict[int, Any] = {}
        self.memories: dict[int, torch.UntypedStorage] = {}

    def value(self, encoded: Any) -> Any:
        if isinstance(encoded, list):
            return encoded[0]
        kind, index = encoded
        if kind != "new":
            return id(self.start.objects[index]) if kind == "id" else self.start.objects[index]
        if index not in self.made:
            self.made[index] = self._make(index, *self.new[index])
        return self.made[index]

    def _moved(self, tensor: Tensor, device: str) -> Tensor:
        """Tensors that shared memory go on sharing it."""
        if tensor.layout != torch.strided or not tensor.numel():
            return tensor.to(device)
        memory = tensor.untyped_storage()
        if memory.data_ptr() not in self.memories:
            self.memories[memory.data_ptr()] = memory.to(device=device)
        place = tensor.storage_offset(), tensor.shape, tensor.stride()
        return torch.empty(0, dtype=tensor.dtype, device=device).set_(self.memories[memory.data_ptr()], *place)

    def _make(self, index: int, kind: str, content: Any, *about: Any) -> Any:
        if kind == "tensor":
            device, axis, is_parameter = about
            tensor = self._moved(content, torch.device(device).type)  # to the present GPU, whichever one saved it
            return batched(tensor, axis) if axis is not None else nn.Parameter(tensor) if is_parameter else tensor
        if kind in ("bytes", "device"):
            return bytes(content) if kind == "bytes" else torch.empty(0, device=content).device
        if kind == "numpy":
            array = np.array(content, dtype=about[0])
            return array[()] if about[1] is None else array.reshape(about[1])
        if kind == "tuple":
            return tuple(map(self.value, content))
        options = {"defaultdict": [CONTAINERS.get(about[0])], "deque": [(), about[1]]}.get(kind, [])
        made = self.made[index] = CONTAINERS[kind](*options)  # before its items, which may refer to it
        items = [self.value(item) for item in content]
        if isinstance(made, dict):
            made.update(zip(items[::2], items[1::2], strict=True))
        else:
            (made.update if isinstance(made, set) else made.extend)(items)
        return made
