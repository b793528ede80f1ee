"""Many Hessian-vector products at one point, from graphs that are built once."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from bench import progress, signals
from bench.machine import memory_budget
from bench.probes.binding import gradients
from bench.probes.examples import Block
from bench.probes.fast.kernels import Replacing
from bench.probes.fast.matrices import prefers_onednn
from bench.probes.fast.second_order import repeated_products
from bench.probes.fast.threads import Workers
from bench.probes.isolation import unfused_attention
from bench.probes.objective import Objective
from bench.probes.traits import LANE_BYTES, SAMPLE, workspace

GRAPH_COPIES = 4  # a gradient's own graph holds about this many times the activations
CPU_GRAPH_BYTES = 3 * 2**30
ONEDNN_WORK = 2**24  # examples × parameters, from which oneDNN saves more than vmap does: the two cannot be combined
GPU_BYTES, VECTORS = 15 * 2**29, 128  # for the graphs and the search for L, which needs room for so many vectors


@dataclass(frozen=True)
class Linearisation:
    """One chunk's gradient with its graph, from which each product is one more backward pass."""

    gradient: Tensor
    mass: float

    @property
    def is_curved(self) -> bool:
        return bool(self.mass) and self.gradient.requires_grad


class KeptGraphs:
    """H·v in the model's own weights. Make and call it inside `objective.isolated()`.

    Chunks are linearised once for all the products at this point, as far as memory allows. Unless `tuned`, it uses
    neither our own second derivatives, nor vmap, nor threads.
    """

    def __init__(self, objective: Objective, tuned: bool = True) -> None:
        self.objective, traits = objective, objective.traits
        self.dimension, self.dtype, self.device = objective.layout.dimension, objective.dtype, objective.device
        self.weights = objective.layout.join(objective.weights.values()).requires_grad_()
        gpu, room = self.device.type == "cuda", workspace(self.device)
        # A GPU is filled by several vectors at once. A CPU does better with one vector and four times the examples.
        size = min(len(objective.examples), traits.chunk_size(objective, 2 if gpu else 0.5))
        self.lanes = traits.lanes(objective) if tuned else Workers.of(1, self.device)
        if self.lanes.count > 1 and not traits.coupled:  # equal chunks, as many for each lane
            rounds = math.ceil(len(objective.examples) / (size * self.lanes.count))
            size = math.ceil(len(objective.examples) / (rounds * self.lanes.count))
        self.chunks = list(traits.pieces(objective, size))
        chunk_bytes = traits.example_bytes * size
        self.block = max(1, 2 * room // (chunk_bytes + self.weights.nbytes))  # vectors to take through at once
        large = chunk_bytes >= LANE_BYTES or (prefers_onednn() and size * self.dimension >= ONEDNN_WORK)
        if self.lanes.count > 1 or not tuned or (large and not gpu):
            self.block = 1
        self.quickly = tuned and self._quick_layers_agree()
        if gpu:
            memory = min(6 * room, GPU_BYTES - VECTORS * self.weights.nbytes)
        else:  # a graph that is built again gives the same products, so the free memory changes no result
            memory = min(CPU_GRAPH_BYTES, memory_budget(self.device) // 4)
        kept = min(len(self.chunks), memory // (GRAPH_COPIES * chunk_bytes + self.weights.nbytes))
        self.kept = [self._linearise(index) for index in range(kept)]

    def __call__(self, vectors: Tensor) -> Tensor:
        """H·v for each row of (k, d)."""
        if len(self.chunks) == 1 and len(vectors) <= self.block and (part := self._part(0)).is_curved:
            signals.check()
            return self._products(part.gradient, vectors).contiguous()
        return self._mean_products(vectors)

    def _mean_products(self, vectors: Tensor) -> Tensor:
        images, masses = torch.zeros_like(vectors), []
        blocks = [slice(start, start + self.block) for start in range(0, len(vectors), self.block)]

        def pieces() -> Iterator[tuple[Linearisation, slice]]:
            for index in range(len(self.chunks)):
                part = self._part(index)
                masses.append(part.mass)
                for rows in blocks if part.is_curved else ():
                    signals.check()
                    progress.advance()
                    yield part, rows

        def work(piece: tuple[Linearisation, slice]) -> tuple[Tensor, float, slice]:
            part, rows = piece
            return self._products(part.gradient, vectors[rows]), part.mass, rows

        with self.lanes.map(work, pieces()) as results:
            for products, mass, rows in results:
                images[rows].add_(products, alpha=mass)
        return images.div_(sum(masses))

    def _part(self, index: int) -> Linearisation:
        return self.kept[index] if index < len(self.kept) else self._linearise(index)

    def _linearise(self, index: int) -> Linearisation:
        return self._linearisation(self.chunks[index], index, self.quickly)

    def _linearisation(self, block: Block, seed: int, quickly: bool) -> Linearisation:
        objective, weights = self.objective, self.objective.layout.split(self.weights)
        layers = [Replacing(repeated_products(self.block == 1)), objective.traits.kernels()] if quickly else []
        with unfused_attention(), objective.evaluating(objective.read(block, seed), *layers, weights=weights) as result:
            (gradient,) = gradients(result.loss, [self.weights], create_graph=True)
        return Linearisation(gradient, result.mass)

    def _quick_layers_agree(self) -> bool:
        """With PyTorch's own, on a few examples. They do not where a forward pass takes a gradient, for one."""
        batch, generator = self.objective.examples.sample(SAMPLE), torch.Generator(self.device).manual_seed(0)
        vector = torch.randn(1, self.dimension, generator=generator, dtype=self.dtype, device=self.device)
        try:
            expected = self._products(self._linearisation(batch, 0, False).gradient, vector)
            found = self._products(self._linearisation(batch, 0, True).gradient, vector.expand(min(2, self.block), -1))
        except Exception:
            return False
        return bool((found[0] - expected[0]).norm() <= torch.finfo(self.dtype).eps ** 0.5 / 3 * expected.norm())

    def _products(self, gradient: Tensor, block: Tensor) -> Tensor:
        def product(vector: Tensor) -> Tensor:
            return torch.autograd.grad(gradient, self.weights, vector, retain_graph=True, materialize_grads=True)[0]

        with self.objective.widening():
            return product(block[0])[None] if len(block) == 1 else torch.vmap(product)(block)
