"""The dual of the least L: maximise Σⱼ sⱼ·vⱼᵀHvⱼ over vectors vⱼ with signs sⱼ and Σⱼ vⱼ² = 1 in each coordinate."""

from dataclasses import dataclass

import torch
from torch import Tensor

DAMPING = 0.3


@dataclass(frozen=True)
class Dual:
    """A point of the dual problem. One checkpoint's is a good start for the next."""

    vectors: Tensor  # (k, d), with unit columns
    signs: Tensor  # (k,)

    @classmethod
    def of(cls, vectors: Tensor, signs: Tensor) -> "Dual":
        """Overwrites `vectors`."""
        return cls(vectors.div_(_lengths(vectors)), signs)

    def climbed(self, images: Tensor) -> tuple["Dual", Tensor, float]:
        """From H·v, which it overwrites: the next point, the shape p, and the lower bound at this point."""
        images.mul_(self.signs[:, None])
        bound = float(_columnwise(images, self.vectors).sum(dtype=torch.float64))
        peak = torch.maximum(images.max(), -images.min()).clamp(min=torch.finfo(images.dtype).tiny)
        shape = _lengths(images.div_(peak))  # scaled, since the squares of a tiny Hessian's entries underflow
        lengths = _lengths(images.addcmul_(self.vectors, shape, value=DAMPING))
        vectors = torch.where(lengths > 1e-15, images.div_(lengths), self.vectors, out=images)
        return Dual(vectors, self.signs), shape.double() * peak, bound

    def widened(self, vectors: Tensor, signs: Tensor) -> "Dual":
        return Dual.of(torch.cat([self.vectors, vectors]), torch.cat([self.signs, signs]))

    def principal(self, share: float, most: int) -> "Dual":
        """The principal axes of each sign that hold over `share` of the squares. Widen it to get unit columns again."""
        same = self.signs[:, None] == self.signs
        squares, mixes = torch.linalg.eigh((self.vectors @ self.vectors.T * same).double())
        mixes = mixes.T[squares > share * squares.sum()][-most:].to(self.vectors)
        return Dual(mixes @ self.vectors, torch.where(mixes.square() @ self.signs < 0, -1, 1).to(self.signs))


def _columnwise(first: Tensor, second: Tensor) -> Tensor:
    """The dot products of the columns, without a temporary of the full size."""
    total = torch.zeros_like(first[0])
    for left, right in zip(first, second, strict=True):
        total.addcmul_(left, right)
    return total


def _lengths(vectors: Tensor) -> Tensor:
    return _columnwise(vectors, vectors).sqrt_()
