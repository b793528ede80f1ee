"""Run a module's loss at other weights than its own, and take its gradient there."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from bench.errors import InputError
from bench.problem import Batch, Loss
from bench.state import State

Tensors = dict[str, Tensor]


class Bound:
    """A module with its loss. There are two ways to give it other weights, and both are undone afterwards."""

    def __init__(self, module: nn.Module, loss: Loss) -> None:
        self.module, self.loss = module, loss
        names = {id(tensor): name for name, tensor in self.own().items()}
        self.places: list[tuple[Any, str, str]] = [  # a layer's table of tensors, a key in it, and the tensor's name
            (table, key, names[id(tensor)])
            for layer in module.modules()
            for table in (layer._parameters, layer._buffers)
            for key, tensor in table.items()
            if id(tensor) in names
        ]
        self.home = next(module.parameters()).device
        self.buffers = [name for name, tensor in module.named_buffers() if id(tensor) in names]
        self._remembered: State | None = None
        self._is_lent = False

    def own(self) -> Tensors:
        """The module's real parameters and buffers. A tied one appears once, and one that has no shape yet does not."""
        named = (*self.module.named_parameters(), *self.module.named_buffers())
        return {name: tensor for name, tensor in named if not nn.parameter.is_lazy(tensor)}

    def __call__(self, batch: Batch) -> Tensor:
        return self.loss(self.module, batch)

    def at(self, tensors: Mapping[str, Tensor], batch: Batch) -> Tensor:
        with self.substituted(tensors):
            return self(batch)

    def state(self) -> State:
        """Of all that the module and the loss can reach."""
        return self._remembered or State(model=self.module, loss=self.loss)

    @contextmanager
    def remembering(self) -> Iterator[None]:
        """Copy the state once for many uses of `kept`, between which nothing else may change it."""
        before, self._remembered = self._remembered, self.state()
        try:
            yield
        finally:
            self._remembered = before

    @contextmanager
    def kept(self) -> Iterator[State]:
        """Undo whatever happens to the state. One use within another goes back to its own start."""
        nested, self._is_lent = self._is_lent, True
        state = State(model=self.module, loss=self.loss) if nested else self.state()
        try:
            yield state
        finally:
            self._is_lent = nested
            state.restore()

    @contextmanager
    def substituted(self, tensors: Mapping[str, Tensor]) -> Iterator[None]:
        """The shortcut, as in `functional_call`: the layers hold these tensors in place of their own.

        It leaves the real parameters alone, and so it misses their hooks, and any list or closure that holds one.
        """
        before = [(table, key, name, table[key]) for table, key, name in self.places if name in tensors]
        try:
            for table, key, name, _ in before:
                table[key] = tensors[name]
            yield
        finally:
            for table, key, _, own in before:
                table[key] = own

    @contextmanager
    def overwritten(self, tensors: Mapping[str, Tensor]) -> Iterator[Tensors]:
        """The plain way: the real parameters, which it yields, hold these values and start with no gradient."""
        own = self.own()
        # A parameter whose type changes gets a new gradient accumulator, which DDP or a view would never hear of.
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        trained = {name: tensor for name, tensor in tensors.items() if name in own and own[name].requires_grad}
        if (distributed and not self.takes(trained)) or (self.has_views and not self.takes(tensors)):
            raise InputError(
                "This model works only on its real parameters, and DDP or a view of one forbids another precision."
            )
        with ExitStack() as stack:
            for name in own.keys() & tensors.keys():
                tensor, values = own[name], tensors[name].detach()
                stack.callback(_put, tensor, tensor.data, tensor.grad if tensor.is_leaf else None)
                if self.has_views:
                    stack.callback(tensor.data.copy_, tensor.data.clone())
                    values = tensor.data.copy_(values)
                _put(tensor, values, None)
                if hooks := tensor._post_accumulate_grad_hooks:  # they may step an optimizer
                    stack.callback(hooks.update, dict(hooks))
                    hooks.clear()
            yield own

    @cached_property
    def has_views(self) -> bool:
        """Whether the model keeps a view of a parameter, which must change with it."""
        parameters = {id(parameter) for parameter in self.module.parameters()}
        return any(isinstance(each, Tensor) and id(each._base) in parameters for each in self.state().objects)

    def takes(self, tensors: Mapping[str, Tensor]) -> bool:
        """Whether these tensors have the types and devices of the module's own."""
        pairs = ((own, tensors.get(name, own)) for name, own in self.own().items())
        return all((own.dtype, own.device) == (other.dtype, other.device) for own, other in pairs)


def _put(tensor: Tensor, values: Tensor, grad: Tensor | None) -> None:
    tensor.grad = None
    tensor.data = values
    tensor.grad = grad


def nodes_of(loss: Tensor) -> set[Any]:
    """The steps of its backward pass."""
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return seen


def calls_back(loss: Tensor) -> bool:
    """Whether the backward pass runs any of the model's own Python."""
    return any(isinstance(node, BackwardCFunction) for node in nodes_of(loss))


def gradients(loss: Tensor, leaves: Sequence[Tensor], create_graph: bool = False, plain: bool = False) -> list[Tensor]:
    """With `plain`, what `backward()` leaves in `.grad`.

    `autograd.grad` gives the same and touches less, unless the model's own Python starts a backward pass within
    this one, as a reentrant checkpoint does.
    """
    if not loss.requires_grad:
        raise InputError("The loss does not depend on the measured parameters.")
    if plain and not create_graph and calls_back(loss):
        loss.backward()
        return [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad.to_dense() for leaf in leaves]
    found = torch.autograd.grad(loss, leaves, create_graph=create_graph, materialize_grads=True)
    return [part.to_dense() if part.is_sparse else part for part in found]
