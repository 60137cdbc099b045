"""How a tensor of each type lies in a file: as one plane of bytes, or as q8align's two."""

import functools
from typing import NamedTuple

from ggufsmith.archs.view import Shape
from ggufsmith.quant import formats, q8align


class Plane(NamedTuple):
    name: str
    shape: Shape
    type: str

    @property
    def size(self) -> int:
        return formats.nbytes(self.type, self.shape)


def planes(name: str, shape: Shape, type: str) -> list[Plane]:
    if type != q8align.NAME:
        return [Plane(name, shape, type)]
    return list(map(Plane, q8align.plane_names(name), q8align.plane_shapes(shape), ("i8", "f32")))


def rows_per_line(type: str) -> int:
    """How many rows are interleaved into one run of bytes."""
    return 2 if type == q8align.NAME else 1


@functools.lru_cache(maxsize=4096)
def line_bytes(type: str, columns: int) -> tuple[int, ...]:
    """The bytes that the first `columns` of a line take in each plane."""
    return tuple(plane.size for plane in planes("", (rows_per_line(type), columns), type))
