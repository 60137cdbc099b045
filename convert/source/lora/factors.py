"""An adapter's change to one GGUF tensor, as the two factors that llama.cpp multiplies at run time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ggufsmith.archs.view import View
from ggufsmith.base.scratch import Scratch
from ggufsmith.source import view_reading
from ggufsmith.source.elements import Floats
from ggufsmith.source.lora.tracing import NotLowRank, Patches, terms_of
from ggufsmith.source.stored import Span, Stored


@dataclass(frozen=True)
class Change:
    """B @ A for each matrix of `view`. A matrix with several updates has their factors side by side."""

    view: View
    patches: Patches
    # The most that a matrix needs. The others are filled up with zeros.
    rank: int
    # llama.cpp multiplies by this over the rank, so B carries whatever else an update is scaled by.
    alpha: float

    def factors(self, matrix: int) -> tuple[Floats, Floats]:
        """A and B."""
        height, width = self.view.shape[-2:]
        a, b = np.zeros((self.rank, width), np.float32), np.zeros((height, self.rank), np.float32)
        used = 0
        for term in terms_of(self.view, matrix, self.patches):
            left, right = term.update.factors(term.matrix, slice(None), Scratch())
            if term.turned:
                left, right = right.T, left.T
            own = slice(used, used := used + len(right))
            if used > self.rank:
                raise NotLowRank
            scale = term.gain * term.update.scaling * (self.rank / self.alpha if self.alpha else 1)
            a[own] = right[:, term.across]
            # The packer reports what is not finite, with the tensor's name.
            with np.errstate(all="ignore"):
                b[term.rows, own] = left[term.down] * np.float32(scale)
        return a, b


def change_of(view: View, patches: Patches, alpha: float) -> Change:
    """Reads no weight. Raises `NotLowRank`."""
    view = view.reshape(1, -1) if len(view.shape) == 1 else view
    own = {name: patches[name] for name in view.sources() if name in patches}
    ranks = []
    for matrix in view_reading.matrices(view.shape):
        names = view_reading.sources_of(view, (*matrix, *view_reading.whole(view.shape[-2:])))
        ranks.append(sum(update.rank for update in {p.update for name in names for p in own.get(name, ())}))
    rank = max(ranks)
    if sum(term.update.rank for term in terms_of(view, ranks.index(rank), own)) > rank:
        raise NotLowRank
    return Change(view, own, rank, alpha)


class Factor(Stored):
    """A of a change, [..., rank, columns], or B, [..., rows, rank]."""

    dtype = "f32"

    def __init__(self, change: Change, *, is_b: bool) -> None:
        *stack, height, width = change.view.shape
        self.shape = (*stack, height, change.rank) if is_b else (*stack, change.rank, width)
        self._change = change
        self._is_b = is_b

    def read(self, start: int, stop: int, scratch: Scratch) -> Floats:
        height = self.shape[-2]
        matrices = range(start // height, math.ceil(stop / height))
        rows = np.concatenate([self._change.factors(matrix)[self._is_b] for matrix in matrices])
        return rows[start % height :][: stop - start]

    def spans(self, start: int, stop: int) -> Iterator[Span]:
        # The adapter's tensors are kept once they are read, and A is written first.
        if not self._is_b:
            patches = (patch for each in self._change.patches.values() for patch in each)
            for update in dict.fromkeys(patch.update for patch in patches):
                yield from update.spans(start)
