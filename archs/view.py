"""Lazy views: how an output tensor is made of source tensors. Nothing here touches a weight."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

Shape = tuple[int, ...]
Elementwise = Callable[[NDArray[np.float32]], NDArray[Any]]

# A computed tensor travels inside the plan, so it has to stay small.
MAX_COMPUTED_ELEMENTS = 1 << 20


@dataclass(frozen=True, eq=False, slots=True)
class View:
    """A tensor described by what it is made of. Shapes are in PyTorch's order."""

    shape: Shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def inputs(self) -> tuple[View, ...]:
        return ()

    def reshape(self, *shape: int) -> View:
        if shape.count(-1) == 1:
            inferred = self.size // max(1, -math.prod(shape))
            shape = tuple(inferred if extent == -1 else extent for extent in shape)
        if math.prod(shape) != self.size or any(extent < 0 for extent in shape):
            raise ValueError(f"cannot reshape {self.shape} to {shape}")
        return self if shape == self.shape else Reshaped(shape, self)

    def permute(self, *axes: int) -> View:
        if sorted(axes) != list(range(len(self.shape))):
            raise ValueError(f"{axes} is no permutation of the axes of {self.shape}")
        if list(axes) == sorted(axes):
            return self
        return Permuted(tuple(self.shape[axis] for axis in axes), self, axes)

    def transposed(self) -> View:
        """The last two axes swapped."""
        rank = len(self.shape)
        return self.permute(*range(rank - 2), rank - 1, rank - 2)

    def slice(self, axis: int, start: int, stop: int, step: int = 1) -> View:
        """Parts of one tensor must be sliced from the same view object, along one axis, to be restorable."""
        axis = range(len(self.shape))[axis]
        if not (0 <= start < stop <= self.shape[axis] and step > 0):
            raise ValueError(f"cannot take {start}:{stop}:{step} on axis {axis} of {self.shape}")
        picked = range(start, stop, step)
        if len(picked) == self.shape[axis]:
            return self
        return Sliced(with_extent(self.shape, axis, len(picked)), self, axis, picked)

    def split(self, axis: int, *sizes: int) -> list[View]:
        if sum(sizes) != self.shape[axis]:
            raise ValueError(f"cannot split axis {axis} of {self.shape} into {sizes}")
        starts = [sum(sizes[:index]) for index in range(len(sizes))]
        return [self.slice(axis, start, start + size) for start, size in zip(starts, sizes, strict=True)]

    def map(self, function: Elementwise, inverse: Elementwise) -> View:
        """Applies `function` to each element, in f32. Both functions must be picklable."""
        return Mapped(self.shape, self, function, inverse)

    def substituted(self, views: Mapping[str, View]) -> View:
        """This view with each source replaced by the view of its name."""
        match self:
            case Source():
                return views[self.name]
            case Derived():
                return replace(self, base=self.base.substituted(views))
            case Joined():
                return replace(self, parts=tuple(part.substituted(views) for part in self.parts))
        return self

    def leaves(self) -> Iterator[Source]:
        for part in self.inputs:
            yield from part.leaves()

    def sources(self) -> list[str]:
        """The names of the source tensors beneath this view, each once."""
        return list(dict.fromkeys(leaf.name for leaf in self.leaves()))


@dataclass(frozen=True, eq=False, slots=True, init=False)
class Source(View):
    """A whole source tensor."""

    name: str

    def __init__(self, name: str, shape: Sequence[int]) -> None:
        object.__setattr__(self, "name", name)
        object.__setattr__(self, "shape", tuple(shape))

    def leaves(self) -> Iterator[Source]:
        yield self


@dataclass(frozen=True, eq=False, slots=True)
class Derived(View):
    """A view of one other view."""

    base: View

    @property
    def inputs(self) -> tuple[View, ...]:
        return (self.base,)


@dataclass(frozen=True, eq=False, slots=True)
class Reshaped(Derived):
    pass


@dataclass(frozen=True, eq=False, slots=True)
class Permuted(Derived):
    axes: tuple[int, ...]


@dataclass(frozen=True, eq=False, slots=True)
class Sliced(Derived):
    axis: int
    picked: range


@dataclass(frozen=True, eq=False, slots=True)
class Mapped(Derived):
    function: Elementwise
    inverse: Elementwise


@dataclass(frozen=True, eq=False, slots=True)
class Joined(View):
    """Views side by side on `axis`, which is a new leading axis when `stacked`."""

    parts: tuple[View, ...]
    axis: int
    stacked: bool

    @property
    def inputs(self) -> tuple[View, ...]:
        return self.parts


@dataclass(frozen=True, eq=False, slots=True)
class Computed(View):
    values: NDArray[np.float32]


def with_extent(shape: Shape, axis: int, extent: int) -> Shape:
    return (*shape[:axis], extent, *shape[axis + 1 :])


def concat(views: Sequence[View], axis: int = 0) -> View:
    axis = range(len(views[0].shape))[axis]
    if len({with_extent(view.shape, axis, 0) for view in views}) != 1:
        raise ValueError(f"cannot join {[view.shape for view in views]} on axis {axis}")
    if len(views) == 1:
        return views[0]
    extent = sum(view.shape[axis] for view in views)
    return Joined(with_extent(views[0].shape, axis, extent), tuple(views), axis, stacked=False)


def stack(views: Sequence[View]) -> View:
    """The views along a new first axis, in the order given."""
    shapes = {view.shape for view in views}
    if len(shapes) != 1:
        raise ValueError(f"cannot stack views of shapes {sorted(shapes)}")
    return Joined((len(views), *views[0].shape), tuple(views), 0, stacked=True)


def computed(values: NDArray[Any]) -> View:
    """A small tensor that follows from the config, not from the weights."""
    if values.size > MAX_COMPUTED_ELEMENTS:
        raise ValueError(f"a computed tensor holds at most {MAX_COMPUTED_ELEMENTS} elements")
    return Computed(values.shape, values.astype(np.float32))
