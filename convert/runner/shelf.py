"""Where hidden states wait between the steps of a layer: in memory or, if there are too many, in files."""

import math
import mmap
import tempfile
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ggufsmith.base import atomic, system

_SLAB_BYTES = 256 << 20
_ALIGNMENT = 64


class Shelf:
    """Leaves tensors where they are."""

    def zeros(self, shape: Sequence[int], like: Any) -> Any:
        return like.new_zeros(shape)

    def keep(self, nested: Any) -> Any:
        """The same values: a tensor, or a tuple with tensors in it."""
        return nested

    def joined(self, parts: Sequence[Any]) -> Any:
        whole = self.zeros((sum(map(len, parts)), *parts[0].shape[1:]), parts[0])
        for place, part in zip(whole.split(list(map(len, parts))), parts, strict=True):
            place.copy_(part)
            self.rest()
        return whole

    def rest(self) -> None:
        """Gives back the memory of all that is on the shelf. It is read again when it is next used."""


class DiskShelf(Shelf):
    """Maps nameless files in `folder`. Each goes when its last tensor does, or with the process."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._slabs: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()
        self._free = np.empty(0, np.uint8)
        self._lock = threading.Lock()

    def zeros(self, shape: Sequence[int], like: Any) -> Any:
        size = math.prod(shape) * like.element_size()
        if not size:
            return like.new_zeros(shape)
        with self._lock:
            if size > len(self._free):
                self._free = np.frombuffer(self._new_slab(max(size, _SLAB_BYTES)), np.uint8)
            taken, self._free = self._free[:size], self._free[size + -size % _ALIGNMENT :]
        return torch.from_numpy(taken).view(like.dtype).view(*shape)

    def keep(self, nested: Any) -> Any:
        if isinstance(nested, tuple):
            return tuple(map(self.keep, nested))
        if not isinstance(nested, torch.Tensor) or not nested.ndim:
            return nested
        return self.zeros(nested.shape, nested).copy_(nested)

    def rest(self) -> None:
        with self._lock:
            for slab in self._slabs if hasattr(mmap, "MADV_DONTNEED") else ():
                slab.madvise(mmap.MADV_DONTNEED)

    def _new_slab(self, size: int) -> mmap.mmap:
        with atomic.writing_to(self._folder), tempfile.TemporaryFile(dir=self._folder) as file:
            # A full disk must show now: met through the mapping, it would kill the process.
            system.reserve(file.fileno(), size)
            slab = mmap.mmap(file.fileno(), size)
        self._slabs.add(slab)
        return slab
