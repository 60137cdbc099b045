"""Reused working memory, since fresh arrays cost a page fault every 4 KiB."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

_ALIGNMENT = 64


class Scratch:
    """One thread's arena. Its arrays stay valid until `reset`."""

    def __init__(self) -> None:
        self._arena = np.empty(0, np.uint8)
        self._used = 0

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        start = self._used
        self._used += -(-size // _ALIGNMENT) * _ALIGNMENT
        if self._used > self._arena.size:
            return np.empty(shape, dtype)
        return self._arena[start : start + size].view(dtype).reshape(shape)

    def reset(self) -> None:
        """Frees every array for reuse, and grows the arena to what the last round needed."""
        if self._used > self._arena.size:
            block = np.empty(self._used + _ALIGNMENT, np.uint8)
            self._arena = block[-block.ctypes.data % _ALIGNMENT :]
        self._used = 0
