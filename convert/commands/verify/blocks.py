"""Compares one tile of a file with its source, block by block and row by row."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggufsmith.commands.verify import bounds, slopes
from ggufsmith.commands.verify.bounds import RUN, Rounding
from ggufsmith.commands.verify.slopes import Totals
from ggufsmith.errors import UsageError, WeightError
from ggufsmith.quant import codec, formats, lines, q8align
from ggufsmith.quant.codebooks import OCTET, Codebook, Signs
from ggufsmith.quant.formats import FORMATS, Format, Levels

# Source weights this close, against their run's peak, may have been in either order when they were packed.
_TIE = 2.0**-7
# No rounding of the source changes a sign, so less room is needed around zero.
_SIGN_TIE = 2.0**-10
# A codebook keeps no order, but most keep the signs: all of them, or all but the one that is implied.
_WRONG_SIGNS = {Signs.FREE: 0, Signs.EVEN: 1}
_SAMPLED_SHARE = 16
_WIDEST_BLOCK = 256
_SMALL_TILE = 1 << 16
# With more steps than this, the bound on the error is tighter than what slopes and samples would tell.
_FINE_STEPS = 64
# Our own encoder is asked about no more rows of a tile than this.
_TRIED_ROWS = 32


class Place(NamedTuple):
    row: int
    column: int


@dataclass
class Tally:
    """What is known of a matrix, or of a part of it."""

    # The fields of `Totals`.
    sums: NDArray[np.float64] = field(default_factory=lambda: np.zeros(len(Totals._fields)))
    bad_blocks: int = 0
    first_bad: Place | None = None
    # Rows whose slope is wrong, in whole or in part.
    bad_rows: int = 0
    first_bad_row: Place | None = None
    # Whether the source is in 16 bits, and so may be a rounded copy of the one that was converted.
    narrow_source: bool = False

    @property
    def totals(self) -> Totals:
        return Totals(*self.sums)

    @property
    def error(self) -> float:
        return float(self.sums[0])

    @property
    def energy(self) -> float:
        return float(self.sums[1])

    def add(self, other: "Tally", row: int = 0, column: int = 0) -> None:
        def earlier(own: Place | None, theirs: Place | None) -> Place | None:
            moved = theirs and Place(theirs.row + row, theirs.column + column)
            return min(filter(None, (own, moved)), default=None)

        self.sums += other.sums
        self.bad_blocks += other.bad_blocks
        self.bad_rows += other.bad_rows
        self.first_bad = earlier(self.first_bad, other.first_bad)
        self.first_bad_row = earlier(self.first_bad_row, other.first_bad_row)
        self.narrow_source |= other.narrow_source


def compare_blocks(blocks: NDArray[np.uint8], type: str, source: NDArray[Any], rounding: Rounding) -> Tally:
    """Blocks of any ggml type against the matrix that they were packed from."""
    entry = FORMATS[type]
    if entry.float_error:
        return _compare_floats(blocks, type, source, entry.float_error)
    # Three levels leave so large an error that every block would have to be examined.
    if rounding is Rounding.RECORDED or (entry.ternary and _repacks_to(blocks, type, source)):
        sums = codec.examine(blocks, type, source)
        tally = _tally(sums, [], RUN, slopes.totals(sums, sums.shape[2]))
        tally.narrow_source = codec.float_type(source) != "f32"
        return tally
    if entry.block % RUN:
        return _compare_decoded(codec.unpack(blocks, type), entry, source)
    return _judged(blocks, type, entry, source, rounding)


def compare_planes(values: NDArray[np.int8], scales: NDArray[np.float32], source: NDArray[Any]) -> Tally:
    """q8align planes against their source. One source has one packing, so equal bytes settle it."""
    try:
        packed_values, packed_scales = q8align.pack(source)
        same = _same_bytes(values, packed_values) and _same_bytes(scales, packed_scales)
    except WeightError:
        same = False
    if same:
        # Decoding is the slow part, and now only the reported error needs it.
        rows = 2 * -(-len(source) // (2 * _SAMPLED_SHARE))
        sample = q8align.unpack(values[:rows], scales[:rows])
        sums = codec.examine(sample.view(np.uint8), "f32", source[:rows])
        return _tally(sums, [], RUN)
    # Each scale is stored twice, and the decoder reads only the first copy.
    corners = scales.reshape(len(scales) // 2, -1, 2, 2)
    torn = (corners[..., 0, :] != corners[..., 1, :]).transpose(0, 2, 1).reshape(len(scales), -1)
    decoded = q8align.unpack(values, scales)
    decoded.reshape(*torn.shape, RUN)[torn] = np.nan
    return _compare_decoded(decoded, FORMATS[q8align.NAME], source)


def own_sums(source: NDArray[Any], type: str) -> NDArray[np.float32] | None:
    """As `codec.examine`, for our own encoder's work on these rows. None if it cannot pack them."""
    try:
        return codec.examine(lines.round_trip(source, type).view(np.uint8), "f32", source)
    except (UsageError, WeightError):
        return None


def _compare_floats(
    blocks: NDArray[np.uint8], type: str, source: NDArray[Any], error: tuple[float, float]
) -> Tally:
    # Storing a source in its own type, or a narrow one in f32, loses nothing.
    exact = codec.float_type(source) != "f32" and type in ("f32", codec.float_type(source))
    relative, absolute = (0.0, 0.0) if exact else error
    if spare := -source.shape[1] % RUN:
        source = np.pad(source, ((0, 0), (0, spare)))
        blocks = np.pad(blocks, ((0, 0), (0, formats.row_bytes(type, spare))))
    sums = codec.examine(blocks, type, source)
    # An f32 source may itself be the result of a sum, which could tip a tie.
    limit = sums[1] * (1.01 * relative**2) + RUN * absolute**2 if relative else 0.0
    return _tally(sums, np.flatnonzero(~(sums[0] <= limit)), RUN)


def _compare_decoded(decoded: NDArray[np.float32], entry: Format, source: NDArray[Any]) -> Tally:
    if spare := -source.shape[1] % RUN:
        decoded, source = (np.pad(array, ((0, 0), (0, spare))) for array in (decoded, source))
    return _judged(decoded.view(np.uint8), "f32", entry, source, Rounding.NEAREST)


def _judged(
    blocks: NDArray[np.uint8], held_as: str, entry: Format, source: NDArray[Any], rounding: Rounding
) -> Tally:
    block, levels = max(RUN, entry.block), entry.levels
    if rounding is Rounding.IMPORTANCE and levels and not entry.uses_importance:
        rounding = Rounding.NEAREST
    if isinstance(entry.grid, Codebook):
        decoded = codec.unpack(blocks, held_as)
        sums = codec.examine(decoded.view(np.uint8), "f32", source)
        weighted = rounding is Rounding.IMPORTANCE
        bad, quick = _wild_blocks(sums, entry, block, up_to_peak=weighted), False
        if rounding is not Rounding.ERROR_FEEDBACK and entry.grid.signs in _WRONG_SIGNS:
            groups = _groups_with_wrong_signs(decoded, source, sums[2], entry.grid, weighted)
            bad = np.union1d(bad, groups // (block // entry.grid.group))
    elif levels is None or rounding is Rounding.ERROR_FEEDBACK:
        sums = codec.examine(blocks, held_as, source)
        bad, quick = _wild_blocks(sums, entry, block), False
    else:
        # A type of small blocks is packed in less time than it takes to check the order in each.
        quick = block < _WIDEST_BLOCK and source.size > _SMALL_TILE
        sums = codec.examine(blocks, held_as, source, 0 if quick else min(RUN, levels.shared))
        bad = _suspects(sums, levels, block)
        if bad.size:
            rows, places = np.divmod(bad, source.shape[1] // block)
            chosen = blocks.reshape(len(blocks), source.shape[1] // block, -1)[rows, places]
            original = np.ascontiguousarray(source.reshape(len(source), -1, block)[rows, places])
            bad = bad[~_acquitted(chosen, held_as, entry, original, rounding is Rounding.IMPORTANCE)]
    if levels and levels.steps > _FINE_STEPS and rounding is Rounding.NEAREST:
        return _tally(sums, bad, block)
    by_row = slopes.totals(sums, sums.shape[2])
    tally = _tally(sums, bad, block, by_row)
    askew = _askew(by_row, entry, source, rounding)
    if not (askew.size or quick or source.shape[1] % _WIDEST_BLOCK):
        askew = _askew(slopes.totals(sums, _WIDEST_BLOCK // RUN), entry, source, rounding)
    if askew.size:
        tally.bad_rows, tally.first_bad_row = len(np.unique(askew[:, 0])), Place(*askew[0].tolist())
    return tally


def _askew(found: Totals, entry: Format, source: NDArray[Any], rounding: Rounding) -> NDArray[np.intp]:
    """The row and column of each stretch with a wrong slope, but for weights on which ours has one too."""
    flagged = np.flatnonzero(slopes.is_askew(found, entry, rounding, whole_matrix=False))
    if not flagged.size:
        return flagged
    width = source.size // len(found.error)
    rows, places = np.divmod(flagged, source.shape[1] // width)
    tried = np.linspace(0, len(rows) - 1, min(len(rows), _TRIED_ROWS)).astype(np.intp)
    original = np.ascontiguousarray(source.reshape(len(source), -1, width)[rows[tried], places[tried]])
    if (own := own_sums(original, entry.name)) is not None:
        ours = slopes.totals(own, width // RUN)
        if slopes.is_askew(ours, entry, rounding, whole_matrix=False, leeway=0.5).all():
            return flagged[:0]
    return np.stack([rows, places * width], axis=1)


def _suspects(sums: NDArray[np.float32], levels: Levels, block: int) -> NDArray[np.intp]:
    """The blocks that hold a run with more than an ordinary error, with a NaN, or out of order."""
    error, energy, peak = sums[:3]
    flagged = ~(error <= bounds.ORDINARY_RUN.of(levels, peak * peak, energy))
    if len(sums) > 4:
        flagged |= _is_out_of_order(sums, levels)
    elif levels.steps <= _FINE_STEPS:
        # Where the whole source differs a little, any sample shows it.
        flagged[:: 4 * _SAMPLED_SHARE] = True
    return _blocks_with(flagged, block)


def _is_out_of_order(sums: NDArray[np.float32], levels: Levels) -> NDArray[np.bool_]:
    """Rounding to the nearest level never reverses two weights, whatever scale the encoder chose."""
    reversed: NDArray[np.bool_] = sums[4] > sums[2] * min(_TIE, 0.25 / levels.steps)
    return reversed


def _groups_with_wrong_signs(
    decoded: NDArray[np.float32],
    source: NDArray[Any],
    peaks: NDArray[np.float32],
    book: Codebook,
    weighted: bool,
) -> NDArray[np.intp]:
    def is_wrong(signed: NDArray[np.float32], ties: NDArray[np.float32]) -> NDArray[np.bool_]:
        counts = np.bitwise_count(np.ascontiguousarray(signed < -ties).view(np.uint64))
        return np.asarray(counts > _WRONG_SIGNS[book.signs])

    signed = (np.sign(decoded) * codec.to_f32(source)).reshape(-1, book.group)
    ties = np.repeat(_SIGN_TIE * peaks, RUN // book.group)[:, np.newaxis]
    octets = np.flatnonzero(is_wrong(signed, ties))
    groups = np.unique(octets // (book.group // OCTET))
    # ggml leaves the signs out of a group for which it finds no scale, so that all its weights are alike.
    held = decoded.reshape(-1, book.group)[groups]
    groups = groups[(held != np.abs(held[:, :1])).any(axis=1)]
    if weighted and book.signs is Signs.EVEN:
        # Where the one wrong sign outweighs the rest, ggml finds a negative scale, and turns every sign.
        groups = groups[is_wrong(-signed[groups], ties[groups]).any(axis=1)]
    return np.asarray(groups)


def _wild_blocks(
    sums: NDArray[np.float32], entry: Format, block: int, *, up_to_peak: bool = False
) -> NDArray[np.intp]:
    def with_usual(runs: NDArray[np.float32]) -> Any:
        # A row that is larger than the rest has larger errors to pass along.
        return runs + np.maximum(runs.mean(axis=1, keepdims=True), runs.mean())

    error, energy, peak, _ = sums
    limit = bounds.WILD_RUN * with_usual(energy)
    if entry.block > 1:
        expected = with_usual(bounds.expected_error(entry, peak * peak, energy))
        limit = np.minimum(limit, bounds.WILD_RUN_ERRORS * expected + RUN * bounds.grain(entry) ** 2)
    if up_to_peak:
        # ggml may fit the lowest level to one important outlier, which makes all 32 weights as large.
        limit = np.maximum(limit, bounds.STRETCHED_RUN * peak * peak)
    # No encoder gives up every weight of a block.
    blank = np.asarray(_is_blank(sums).reshape(-1, block // RUN).all(axis=1))
    blank &= peak.reshape(len(blank), -1).max(axis=1) > 4 * bounds.grain(entry) + np.sqrt(energy.mean()) / RUN
    return np.union1d(_blocks_with(~(error <= limit), block), np.flatnonzero(blank))


def _is_blank(sums: NDArray[np.float32]) -> NDArray[np.bool_]:
    """Which runs decode to zeros."""
    blank: NDArray[np.bool_] = (sums[0] == sums[1]) & (sums[3] == -sums[1])
    return blank


def _blocks_with(flagged_runs: NDArray[np.bool_], block: int) -> NDArray[np.intp]:
    return np.flatnonzero(
        flagged_runs if block == RUN else flagged_runs.reshape(-1, block // RUN).any(axis=1)
    )


def _acquitted(
    blocks: NDArray[np.uint8], held_as: str, entry: Format, source: NDArray[Any], weighted: bool
) -> NDArray[np.bool_]:
    """Which suspect blocks, one to a row, an honest encoder could have written."""
    levels = entry.levels
    assert levels is not None
    sums = codec.examine(blocks, held_as, source, min(RUN, levels.shared))
    error, energy, peak_squares, *_ = slopes.totals(sums, sums.shape[2])
    # No importance makes an encoder give up every weight, so a block of zeros gets no such allowance.
    blank = np.asarray(_is_blank(sums).all(axis=1))
    limit = bounds.block_limit(levels, False, peak_squares, energy, source.shape[1])
    if weighted:
        limit = np.where(
            blank, limit, bounds.block_limit(levels, True, peak_squares, energy, source.shape[1])
        )
    passed: NDArray[np.bool_] = error <= limit
    if (rest := np.flatnonzero(~passed)).size and (own := own_sums(source[rest], entry.name)) is not None:
        margin = np.where(blank[rest], 1, bounds.OWN_ENCODING_MARGIN**2)
        passed[rest] = error[rest] <= margin * slopes.totals(own, own.shape[2]).error
    return passed & ~_is_out_of_order(sums, levels).any(axis=1)


def _repacks_to(blocks: NDArray[np.uint8], type: str, source: NDArray[Any]) -> bool:
    try:
        return np.array_equal(blocks, codec.pack(source, type))
    except WeightError:
        return False


def _same_bytes(first: NDArray[Any], second: NDArray[Any]) -> bool:
    return np.array_equal(first.reshape(-1).view(np.uint64), second.reshape(-1).view(np.uint64))


def _tally(
    sums: NDArray[np.float32], bad: Sequence[int] | NDArray[np.intp], block: int, by_row: Totals | None = None
) -> Tally:
    """Summing `by_row` is slower, and more precise."""
    first = Place(*divmod(int(bad[0]) * block, sums.shape[2] * RUN)) if len(bad) else None
    return Tally(
        np.sum(by_row or slopes.totals(sums, sums[0].size), axis=1, dtype=np.float64), len(bad), first
    )
