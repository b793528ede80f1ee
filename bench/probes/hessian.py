"""Hessian-vector products of an objective."""

from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointError

from bench import signals
from bench.probes.isolation import own_randomness, unfused_attention
from bench.probes.objective import Objective
from bench.probes.second_order import RepeatedProducts
from bench.probes.survey import Survey, workspace

GRAPH_COPIES = 4  # a gradient's own graph holds about this many times the activations
CPU_GRAPH_BYTES = 2**30


@dataclass(frozen=True)
class Linearisation:
    """One chunk's gradient with its graph, from which each product is one more backward pass."""

    gradient: Tensor
    mass: float


class Hessian:
    """The Hessian in the objective's basis. Make and call it inside `objective.isolated()`.

    Chunks are linearised once for all the products at this point, as far as memory allows.
    """

    def __init__(self, objective: Objective, survey: Survey) -> None:
        self.objective, self.random = objective, survey.random
        self.dimension, self.dtype, self.device = objective.layout.dimension, objective.dtype, objective.device
        self.products = 0
        self.weights = objective.layout.join(objective.weights.values()).requires_grad_()
        # A GPU is filled by several vectors at once. A CPU does better with one vector and four times the examples.
        copies = 2 if self.device.type == "cuda" else 0.5
        self.chunks = list(survey.chunks(objective, copies))
        chunk_bytes = survey.example_bytes * min(len(objective.examples), survey.chunk_size(objective, copies))
        room = workspace(self.device)
        memory = 6 * room if self.device.type == "cuda" else CPU_GRAPH_BYTES
        kept = min(len(self.chunks), memory // (GRAPH_COPIES * chunk_bytes + self.weights.nbytes))
        self.kept = [self._linearise(index) for index in range(kept)]
        self.block = max(1, 2 * room // (chunk_bytes + self.weights.nbytes))  # vectors to take through at once

    def __call__(self, vectors: Tensor) -> Tensor:
        """H·v for each row of (k, d)."""
        basis = self.objective.basis
        pushed = basis.push(vectors) if basis else vectors
        images, mass = torch.zeros_like(vectors), 0.0
        for index in range(len(self.chunks)):
            part = self.kept[index] if index < len(self.kept) else self._linearise(index)
            mass += part.mass
            if part.mass and part.gradient.requires_grad:
                for image, block in zip(images.split(self.block), pushed.split(self.block), strict=True):
                    signals.check()
                    image.add_(self._products(part.gradient, block), alpha=part.mass)
        self.products += len(vectors)
        return self.objective.pull(images.div_(mass))

    def _linearise(self, index: int, quickly: bool = True) -> Linearisation:
        weights = self.objective.layout.split(self.weights)
        # A model that is random even in evaluation mode must draw the same numbers each time.
        with unfused_attention(), own_randomness(self.device, index) if self.random else nullcontext():
            result = self.objective.evaluate(weights, self.chunks[index], RepeatedProducts() if quickly else None)
            try:
                (gradient,) = self.objective.differentiate(result.loss, {"flat": self.weights}, create_graph=True)
            except CheckpointError:  # activation checkpointing repeats the forward pass with PyTorch's own layers
                if not quickly:
                    raise
                return self._linearise(index, quickly=False)
        return Linearisation(gradient, float(result.masses.sum()))

    def _products(self, gradient: Tensor, block: Tensor) -> Tensor:
        def product(vector: Tensor) -> Tensor:
            return torch.autograd.grad(gradient, self.weights, vector, retain_graph=True, materialize_grads=True)[0]

        return product(block[0])[None] if len(block) == 1 else torch.vmap(product)(block)
