"""Running second moments of a matrix's inputs."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ggufsmith.runner.products import multiply

Mapper = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]

_PANEL = 1024
# Tokens wait until there are this many, as each product costs a pass over the whole sum.
_TOKENS_A_PRODUCT = 2048


class Moments:
    """Sums of squares for an importance matrix or, if `full`, of all products for a Hessian."""

    def __init__(self, *, full: bool, spread: Mapper = map) -> None:
        self.tokens = 0
        self._full = full
        self._spread = spread
        self._waiting: list[Any] = []
        self._sum: Any = None

    def add(self, inputs: Any) -> None:
        self.tokens += len(inputs)
        if self._sum is None:
            self._sum = inputs.new_zeros((inputs.shape[1],) * (2 if self._full else 1))
        if not self._full:
            self._sum += inputs.square().sum(0)
            return
        self._waiting.append(inputs)
        if sum(map(len, self._waiting)) >= _TOKENS_A_PRODUCT:
            self._flush()

    def total(self) -> NDArray[np.float32]:
        self._flush()
        for start in range(_PANEL, len(self._sum) if self._full else 0, _PANEL):
            self._sum[:start, start : start + _PANEL] = self._sum[start : start + _PANEL, :start].T
        total: NDArray[np.float32] = self._sum.cpu().numpy()
        return total

    def _flush(self) -> None:
        if not self._waiting:
            return
        inputs, self._waiting = torch.cat(self._waiting), []
        panels = [slice(start, start + _PANEL) for start in range(0, inputs.shape[1], _PANEL)]

        def add_block(block: tuple[slice, slice]) -> None:
            # numpy sees that a block on the diagonal is symmetric, and computes half of it.
            self._sum[block] += multiply(inputs[:, block[0]].T, inputs[:, block[1]])

        lower = [(rows, columns) for index, rows in enumerate(panels) for columns in panels[: index + 1]]
        list(self._spread(add_block, lower))
