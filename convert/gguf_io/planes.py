"""How a tensor of each type lies in a file: as one plane of bytes, or as those that its record lists."""

import functools
from typing import NamedTuple

from ggufsmith.archs.view import Shape
from ggufsmith.quant import formats


class Plane(NamedTuple):
    name: str
    shape: Shape
    type: str

    @property
    def size(self) -> int:
        return formats.nbytes(self.type, self.shape)


def planes(name: str, shape: Shape, type: str) -> list[Plane]:
    return [
        Plane(name + plane.suffix, (*shape[:-1], shape[-1] // plane.columns_per_value), plane.type)
        for plane in formats.FORMATS[type].planes
    ] or [Plane(name, shape, type)]


def rows_per_line(type: str) -> int:
    return formats.FORMATS[type].rows_per_line


@functools.lru_cache(maxsize=4096)
def line_bytes(type: str, columns: int) -> tuple[int, ...]:
    """The bytes that the first `columns` of a line take in each plane."""
    return tuple(plane.size for plane in planes("", (rows_per_line(type), columns), type))
