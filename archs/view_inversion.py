"""The way back: each source tensor as a view of the tensors that were made from it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from ggufsmith.archs.view import Joined, Mapped, Permuted, Reshaped, Sliced, Source, View, concat, stack

# For each view that was sliced: what is known of it so far, by axis and by the indices picked.
_Pieces = dict[View, dict[int, dict[range, View]]]


def invert(views: Mapping[str, View]) -> dict[str, View]:
    """Maps each source that the views hold in full to a view over `Source(output name)`.

    A source that several outputs hold is taken from the first.
    """
    found: dict[str, View] = {}
    pieces: _Pieces = defaultdict(lambda: defaultdict(dict))
    for name, view in views.items():
        _assign(view, Source(name, view.shape), found, pieces)
    return found


def _assign(target: View, value: View, found: dict[str, View], pieces: _Pieces) -> None:
    match target:
        case Source():
            found.setdefault(target.name, value)
        case Reshaped():
            _assign(target.base, value.reshape(*target.base.shape), found, pieces)
        case Permuted():
            axes = (target.axes.index(axis) for axis in range(len(target.axes)))
            _assign(target.base, value.permute(*axes), found, pieces)
        case Mapped():
            _assign(target.base, value.map(target.inverse, target.function), found, pieces)
        case Joined():
            sizes = [1 if target.stacked else part.shape[target.axis] for part in target.parts]
            for part, share in zip(target.parts, value.split(target.axis, *sizes), strict=True):
                _assign(part, share.reshape(*part.shape), found, pieces)
        case Sliced():
            known = pieces[target.base][target.axis]
            known.setdefault(target.picked, value)
            if order := _ordered(known, target.base.shape[target.axis]):
                parts = [known[picked] for picked in order]
                join = concat if order[0].step == 1 else _interleave
                _assign(target.base, join(parts, target.axis), found, pieces)


def _ordered(picks: Iterable[range], extent: int) -> list[range]:
    """The picks in order if they tile the axis, end to end or interleaved. Otherwise nothing."""
    order = sorted(picks, key=lambda picked: picked.start)
    if sum(map(len, order)) != extent:
        return []
    end_to_end = [0, *(picked.stop for picked in order[:-1])] == [picked.start for picked in order]
    if end_to_end and all(picked.step == 1 for picked in order):
        return order
    count = len(order)
    interleaved = extent % count == 0 and order == [range(start, extent, count) for start in range(count)]
    return order if interleaved else []


def _interleave(parts: list[View], axis: int) -> View:
    shape = parts[0].shape
    axes = (*range(1, axis + 2), 0, *range(axis + 2, len(shape) + 1))
    return stack(parts).permute(*axes).reshape(*shape[:axis], -1, *shape[axis + 1 :])
