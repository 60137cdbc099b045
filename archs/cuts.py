"""How tensor parallelism divides a tensor. A tensor without a cut is whole on every rank."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Segment:
    """`count` indivisible units along the axis, each `size` long. A rank gets its share of each segment."""

    count: int
    size: int
    # What a unit is, for messages: "head", "KV head" or "channel".
    unit: str
    # Ranks may outnumber these units, and then rank r gets unit r * count // ranks.
    repeatable: bool = False


@dataclass(frozen=True)
class Cut:
    # Negative: -1 cuts a matrix by columns or a vector, -2 by rows, -3 between matrices.
    axis: int
    segments: tuple[Segment, ...]


def heads(count: int, size: int) -> Segment:
    return Segment(count, size, "head")


def kv_heads(count: int, size: int) -> Segment:
    return Segment(count, size, "KV head", repeatable=True)


def channels(count: int) -> Segment:
    return Segment(count, 1, "channel")


def by_rows(*segments: Segment) -> Cut:
    return Cut(-2, segments)


def by_columns(*segments: Segment) -> Cut:
    return Cut(-1, segments)
