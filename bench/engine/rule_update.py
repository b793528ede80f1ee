"""How a cohort moves its points by a `Rule`: one of ours, or a user's subclass."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_map

from bench.config.settings import is_builtin
from bench.engine import stacking
from bench.engine.basis import parameters_in
from bench.engine.optimizers import FALLBACK_LR, rule_of
from bench.engine.route import Backend, ShortcutError
from bench.engine.tracing import Program, Programs
from bench.engine.update import Members, Step, Update, clipped

if TYPE_CHECKING:
    from optim.rule import Rule, State

Kernel = Callable[[Tensor, float], None]  # one member's step, from its gradient (d,) and its step size
FUSED_DIMENSION = 8192  # below it, one call of the rule for all members is faster than a fused kernel for each


class RuleUpdate(Update):
    """A rule is written for many rows, and can be compiled or replayed from a CUDA graph."""

    def __init__(self, members: Members, backend: Backend, programs: Programs) -> None:
        super().__init__(members)
        self.backend, self.programs = backend, programs
        built: dict[Any, Any] = {part: rule_of(part) for part in {recipe.optim for recipe in members.recipes}}
        self.rules: list[Rule] = [built[recipe.optim] for recipe in members.recipes]
        self.decays = {id(rule): self._decay(rule) for rule in built.values()}
        self.rates = self.points.new_tensor([[FALLBACK_LR if r.lr is None else r.lr] for r in members.recipes])
        self.stretches = self._alike(slice(0, len(self.points)))
        starts = [(self.rules[rows.start].start(self.points[rows]), rows) for rows in self.stretches]
        if any(start.keys() != starts[0][0].keys() for start, _ in starts):
            raise ShortcutError("optimizer", "the rule keeps other state for other numbers")
        # Each member counts its own steps, since members in different threads are at different ones.
        self.scalars = {name for name, tensor in starts[0][0].items() if not tensor.dim()}
        self.memory = {
            name: torch.cat([s[name].repeat(r.stop - r.start) if name in self.scalars else s[name] for s, r in starts])
            for name in starts[0][0]
        }

    def stepper(self, rows: slice) -> Step:
        if fused := self._fused(rows):
            return fused
        if len(stretches := self._alike(rows)) == 1:
            return self._with_one_rule(rows)
        if self.backend.traced and is_builtin(type(self.rules[0]).__module__):
            return self._with_own_numbers(rows)
        parts = [(self._with_one_rule(own), slice(own.start - rows.start, own.stop - rows.start)) for own in stretches]

        def step(losses: Tensor, grads: Tensor, step: int, factors: Tensor) -> None:
            for move, within in parts:
                move(losses, grads[within], step, factors[within])

        return step

    def optimizers(self, member: int) -> list[Optimizer]:
        parameters = list(parameters_in(self.points[member], self.members.tasks[0].weights).values())
        optimizer = self.rules[member].optimizer(parameters, float(self.rates[member]))
        alike = next(rows for rows in self.stretches if member < rows.stop)
        own = {name: t[alike].max() if name in self.scalars else t[member] for name, t in self.memory.items()}
        optimizer.state[parameters[0]] = own
        return [optimizer]

    def tensors(self) -> dict[str, Tensor]:
        return self.memory

    def verify(self) -> None:
        """A rule must treat each row by itself. It is tried on made-up points and gradients."""
        points, first, second = torch.randn(3, 2, 5, generator=torch.Generator().manual_seed(0), dtype=torch.float64)

        def moved(rule: Rule, rows: slice | int) -> Tensor:
            point = points[rows].clone()
            memory = rule.start(point)
            for grad in (first, second):
                rule.apply(point, grad[rows].clone(), memory, point.new_ones(1), point.new_zeros(5))
            return point

        for rule in (self.rules[rows.start] for rows in self.stretches):
            if not torch.allclose(moved(rule, slice(None))[1], moved(rule, 1)):
                raise ShortcutError("optimizer", "the rule mixes the rows of different runs")

    def _decay(self, rule: Rule) -> Tensor:
        decay = rule.decay(self.members.tasks[0].weights.values()).detach()
        for name in self.members.unused:
            self.layout.split(decay)[name].zero_()
        return decay

    def _alike(self, rows: slice) -> list[slice]:
        """The stretches of these members that have one rule."""
        stretches = [list(same) for _, same in groupby(range(rows.start, rows.stop), lambda m: id(self.rules[m]))]
        return [slice(same[0], same[-1] + 1) for same in stretches]

    def _with_one_rule(self, rows: slice) -> Step:
        rule = self.rules[rows.start]
        memory = {name: t[rows][0] if name in self.scalars else t[rows] for name, t in self.memory.items()}

        def traced(apply: Callable[..., None], arguments: Sequence[Any]) -> Callable[..., None]:
            if not self.backend.compiled or len(self.decays) > 1:  # compiling each member's rule would not pay
                return apply
            key = "update", rows.stop - rows.start, repr((rule, self.constant, self.limits.shape[1]))
            return self.programs.of(key, apply, arguments, compiled=True)

        return self._step(rows, rule.apply, memory, self.decays[id(rule)], traced)

    def _with_own_numbers(self, rows: slice) -> Step:
        """One of our rules under `vmap`, with a batched tensor for each number in which the members differ.

        Tracing freezes its branches. Ours ask only whether a number is 0, and the members of a cohort agree in that.
        """
        rules = self.rules[rows]

        def column(*values: Any) -> Any:
            return values[0] if len(set(values)) == 1 else self.points.new_tensor(values, dtype=torch.float64)

        numbers = {f.name: tree_map(column, *(getattr(rule, f.name) for rule in rules)) for f in fields(rules[0])}
        decay = torch.stack([self.decays[id(rule)] for rule in rules])

        def apply(*tensors: Any) -> None:
            rule = copy.copy(rules[0])
            own, *arguments = tree_map(
                lambda v: stacking.batched(v) if isinstance(v, Tensor) else v, [numbers, *tensors]
            )
            vars(rule).update(own)
            stacking.under_vmap(lambda: rule.apply(*arguments), arguments[:1])

        memory = {name: tensor[rows] for name, tensor in self.memory.items()}
        return self._step(rows, apply, memory, decay, partial(Program, compiled=self.backend.compiled))

    def _step(
        self, rows: slice, apply: Callable[..., None], memory: State, decay: Tensor, traced: Callable[..., Any]
    ) -> Step:
        """`apply` is as a rule's. `traced` turns a function and an example of its arguments into the one to run."""
        points, rates, limits, constant = self.points[rows], self.rates[rows], self.limits[rows], self.constant

        def whole(
            points: Tensor, grads: Tensor, memory: State, rates: Tensor, decay: Tensor, limits: Tensor, factors: Tensor
        ) -> None:
            apply(points, clipped(grads, limits), memory, rates if constant else rates * factors, decay)

        run = traced(whole, (points, points, memory, rates, decay, limits, rates))
        return lambda losses, grads, step, factors: run(points, grads, memory, rates, decay, limits, factors)

    def _fused(self, rows: slice) -> Step | None:
        """On a CPU, PyTorch's own kernel for each member, where it has one. It passes over the memory once."""
        if not self.backend.rewritten or (self.backend.vectorised and self.layout.dimension < FUSED_DIMENSION):
            return None
        kernels = [kernel for member in range(rows.start, rows.stop) if (kernel := self._kernel(member))]
        if len(kernels) < rows.stop - rows.start:
            return None
        counts, rates, limits = self.memory["step"][rows], self.rates[rows], self.limits[rows]

        def step(losses: Tensor, grads: Tensor, step: int, factors: Tensor) -> None:
            counts.add_(1)
            sizes = (rates if self.constant else rates * factors).tolist()
            for kernel, grad, (lr,) in zip(kernels, clipped(grads, limits).contiguous().unbind(), sizes, strict=True):
                kernel(grad, lr)

        return step

    def _kernel(self, member: int) -> Kernel | None:
        rule: Any = self.rules[member]
        kind, decay = type(rule), self.decays[id(rule)]
        if not is_builtin(kind.__module__) or not (decay == decay[0]).all():
            return None
        point, state = [self.points[member]], {name: [tensor[member]] for name, tensor in self.memory.items()}
        options = {"weight_decay": float(decay[0]), "maximize": rule.maximize}
        if kind.__name__ == "AdaGrad":
            fused, buffers = torch._fused_adagrad_, [state["squares"], state["step"]]
            options |= {"lr_decay": rule.lr_decay, "eps": rule.eps}
        elif kind.__name__ in ("Adam", "AdamW"):
            fused = torch._fused_adamw_ if rule.decoupled else torch._fused_adam_  # type: ignore[assignment]
            buffers = [state["mean"], state["square"], state.get("peak", []), state["step"]]
            options |= {"beta1": rule.betas[0], "beta2": rule.betas[1], "eps": rule.eps, "amsgrad": rule.amsgrad}
        else:
            return None
        return lambda grad, lr: fused(point, [grad], *buffers, lr=lr, **options)
