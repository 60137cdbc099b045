"""What a long job tells its caller."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Progress:
    """`done` of `total` units of one stage. A job's stages follow one another."""

    stage: str
    done: int
    total: int
    unit: str = "B"


ProgressCallback = Callable[[Progress], None]
