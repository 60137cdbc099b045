"""Compares one tile of a file with its source, block by block."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggufsmith.commands.verify import bounds
from ggufsmith.commands.verify.bounds import RUN, Rounding
from ggufsmith.errors import UsageError, WeightError
from ggufsmith.quant import codec, formats, lines, q8align
from ggufsmith.quant.formats import FORMATS, Levels

# Source weights this close, against their block's peak, may have been in either order when they were packed.
_TIE = 2.0**-7
_SAMPLED_SHARE = 16


@dataclass
class Tally:
    """Sums over part of a matrix. `first_bad` is the row and column at which its first bad block starts."""

    error: float = 0.0
    energy: float = 0.0
    peak_squares: float = 0.0
    bad_blocks: int = 0
    first_bad: tuple[int, int] | None = None

    def add(self, other: "Tally", row: int = 0, column: int = 0) -> None:
        self.error += other.error
        self.energy += other.energy
        self.peak_squares += other.peak_squares
        self.bad_blocks += other.bad_blocks
        if other.first_bad is not None:
            place = (other.first_bad[0] + row, other.first_bad[1] + column)
            self.first_bad = min(place, self.first_bad or place)


def compare_blocks(blocks: NDArray[np.uint8], type: str, source: NDArray[Any], rounding: Rounding) -> Tally:
    """Blocks of any ggml type against the matrix that they were packed from."""
    entry = FORMATS[type]
    if entry.float_error:
        return _compare_floats(blocks, type, source, entry.float_error)
    if entry.ternary and _repacks_to(blocks, type, source):
        # Three levels leave so large an error that every block would have to be examined.
        return _tally(codec.compare(blocks, type, source), [], RUN)
    if entry.encoder != "pack":
        return _compare_decoded(codec.unpack(blocks, type), type, source)
    sums, block = codec.compare(blocks, type, source), entry.block
    if rounding is Rounding.ERROR_FEEDBACK or entry.levels is None:
        return _tally(sums, _wild_blocks(sums, block), block)
    suspects = _suspects(sums, entry.levels, block)
    if suspects.size:
        weighted = rounding is Rounding.IMPORTANCE and entry.uses_importance
        rows, places = np.divmod(suspects, source.shape[1] // block)
        chosen = blocks.reshape(len(blocks), -1, entry.block_bytes)[rows, places]
        original = _blocks_of(source, suspects, block)
        suspects = suspects[~_acquitted(codec.unpack(chosen, type), type, entry.levels, original, weighted)]
    return _tally(sums, suspects, block)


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
        sums = codec.compare(sample.view(np.uint8), "f32", source[:rows])
        return _tally(sums, [], RUN)
    # Each scale is stored twice, and the decoder reads only the first copy.
    corners = scales.reshape(len(scales) // 2, -1, 2, 2)
    torn = (corners[..., 0, :] != corners[..., 1, :]).transpose(0, 2, 1).reshape(len(scales), -1)
    decoded = q8align.unpack(values, scales)
    decoded.reshape(*torn.shape, RUN)[torn] = np.nan
    return _compare_decoded(decoded, q8align.NAME, source)


def own_error(source: NDArray[Any], type: str) -> NDArray[np.float64]:
    """The squared error of each row under our own encoder, or zeros if it cannot pack them."""
    try:
        return _row_energy(lines.round_trip(source, type) - codec.to_f32(source))
    except (UsageError, WeightError):
        return np.zeros(len(source))


def _compare_floats(
    blocks: NDArray[np.uint8], type: str, source: NDArray[Any], error: tuple[float, float]
) -> Tally:
    # Storing a source in its own type, or a narrow one in f32, loses nothing.
    exact = codec.float_type(source) != "f32" and type in ("f32", codec.float_type(source))
    relative, absolute = (0.0, 0.0) if exact else error
    if spare := -source.shape[1] % RUN:
        source = np.pad(source, ((0, 0), (0, spare)))
        blocks = np.pad(blocks, ((0, 0), (0, formats.row_bytes(type, spare))))
    sums = codec.compare(blocks, type, source)
    # An f32 source may itself be the result of a sum, which could tip a tie.
    limit = sums[1] * (1.01 * relative**2) + RUN * absolute**2 if relative else 0.0
    return _tally(sums, np.flatnonzero(~(sums[0] <= limit)), RUN)


def _compare_decoded(decoded: NDArray[np.float32], type: str, source: NDArray[Any]) -> Tally:
    block, levels = max(RUN, FORMATS[type].block), FORMATS[type].levels
    if spare := -source.shape[1] % block:
        decoded, source = (np.pad(array, ((0, 0), (0, spare))) for array in (decoded, source))
    sums = codec.compare(decoded.view(np.uint8), "f32", source)
    if levels is None:
        return _tally(sums, _wild_blocks(sums, block), block)
    suspects = _suspects(sums, levels, block)
    if suspects.size:
        chosen, original = (_blocks_of(array, suspects, block) for array in (decoded, source))
        suspects = suspects[~_acquitted(chosen, type, levels, original, weighted=False)]
    return _tally(sums, suspects, block)


def _suspects(sums: NDArray[np.float32], levels: Levels, block: int) -> NDArray[np.intp]:
    """The blocks that hold a run with more than an ordinary error, or with a NaN."""
    error, energy, peak = sums
    return _blocks_with(~(error <= bounds.ORDINARY_RUN.of(levels, peak * peak, energy)), block)


def _wild_blocks(sums: NDArray[np.float32], block: int) -> NDArray[np.intp]:
    error, energy, _ = sums
    # A row that is larger than the rest has larger errors to pass along.
    usual = np.maximum(energy.mean(axis=1, keepdims=True), energy.mean())
    return _blocks_with(~(error <= bounds.WILD_RUN * (energy + usual)), block)


def _blocks_with(flagged_runs: NDArray[np.bool_], block: int) -> NDArray[np.intp]:
    places = np.flatnonzero(flagged_runs) // (block // RUN)
    return places[np.diff(places, prepend=-1) > 0] if places.size else places


def _blocks_of(matrix: NDArray[Any], numbers: NDArray[np.intp], block: int) -> NDArray[np.float32]:
    rows, places = np.divmod(numbers, matrix.shape[1] // block)
    return codec.to_f32(np.ascontiguousarray(matrix.reshape(len(matrix), -1, block)[rows, places]))


def _acquitted(
    decoded: NDArray[np.float32], type: str, levels: Levels, source: NDArray[np.float32], weighted: bool
) -> NDArray[np.bool_]:
    """Which suspect blocks, one to a row, an honest encoder could have written."""
    error = _row_energy(decoded - source)
    peaks = np.abs(source).reshape(len(source), -1, RUN).max(axis=2)
    sums = _row_energy(peaks), _row_energy(source), source.shape[1]
    # No importance makes an encoder give up every weight, so a block of zeros gets no such allowance.
    blank = np.asarray(~decoded.any(axis=1))
    plain, allowed = (bounds.block_limit(levels, how, *sums) for how in (False, weighted))
    passed: NDArray[np.bool_] = error <= np.where(blank, plain, allowed)
    if (rest := np.flatnonzero(~passed)).size:
        margin = np.where(blank[rest], 1, bounds.OWN_ENCODING_MARGIN**2)
        passed[rest] = error[rest] <= margin * own_error(source[rest], type)
    tie = peaks.max(axis=1) * min(_TIE, 0.25 / levels.steps)
    return passed & _in_order(decoded, source, levels.shared, tie)


def _in_order(
    decoded: NDArray[np.float32], source: NDArray[np.float32], shared: int, tie: NDArray[np.float32]
) -> NDArray[np.bool_]:
    """Rounding to the nearest level never reverses two weights, whatever scale the encoder chose."""
    order = np.argsort(source.reshape(-1, shared), axis=1)
    order += np.arange(0, source.size, shared)[:, np.newaxis]
    rises, gains = (np.diff(array.reshape(-1)[order]).reshape(len(source), -1) for array in (source, decoded))
    return np.logical_not(((gains < 0) & (rises > tie[:, np.newaxis])).any(axis=1))


def _row_energy(rows: NDArray[np.float32]) -> NDArray[np.float64]:
    energy: NDArray[np.float64] = np.einsum("ij,ij->i", rows, rows, dtype=np.float64)
    return energy


def _repacks_to(blocks: NDArray[np.uint8], type: str, source: NDArray[Any]) -> bool:
    try:
        return np.array_equal(blocks, codec.pack(source, type))
    except WeightError:
        return False


def _same_bytes(first: NDArray[Any], second: NDArray[Any]) -> bool:
    return np.array_equal(first.reshape(-1).view(np.uint64), second.reshape(-1).view(np.uint64))


def _tally(sums: NDArray[np.float32], bad: Sequence[int] | NDArray[np.intp], block: int) -> Tally:
    error, energy, peak = sums
    first = divmod(int(bad[0]) * block, error.shape[1] * RUN) if len(bad) else None
    return Tally(float(error.sum()), float(energy.sum()), float(np.square(peak).sum()), len(bad), first)
