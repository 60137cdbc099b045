"""Rounds a matrix to ggml blocks so that its products with typical inputs change least."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggufsmith.quant import _feedback, codec
from ggufsmith.quant.errors import NonFiniteError, RangeError
from ggufsmith.quant.feedback.factoring import Factor
from ggufsmith.quant.feedback.grids import SUPER_BLOCK, UNEVEN_LEVELS, Floats, Grid
from ggufsmith.quant.formats import FORMATS, GRIDS

Bytes = NDArray[np.uint8]

_PANEL = 128
_BAND_ROWS = 512
_F16_MAX = 65504.0
_F16_LEAST = 2.0**-24
# An uneven level's place in the table, by its distance from the lowest.
_UNEVEN_CODES = np.searchsorted(UNEVEN_LEVELS, np.arange(256) + UNEVEN_LEVELS[0]).astype(np.uint8)


class Rounded(NamedTuple):
    blocks: Bytes
    # Each row's `e' H e`, under the damped Hessian.
    loss: Floats


class _Band(NamedTuple):
    """Some rows, transposed, with their columns in rounding order."""

    levels: NDArray[np.int8]
    scales: Floats
    errors: Floats
    loss: Floats


def _as_f16(values: Floats) -> NDArray[np.float16]:
    if not (np.abs(values) <= _F16_MAX).all():
        raise RangeError("a block's scale overflows f16")
    return values.astype(np.float16)


def _units(columns: Floats, grid: Grid) -> Floats:
    """[super-blocks, 2, rows]: what the integer scales and offsets of a K-quant will multiply."""
    assert grid.scale_range is not None
    least, most = grid.scale_range
    groups = columns.reshape(-1, SUPER_BLOCK // grid.group, grid.group, columns.shape[1])
    low, high = np.minimum(groups.min(axis=2), 0), groups.max(axis=2)
    units = np.zeros((len(groups), 2, columns.shape[1]), np.float32)
    if grid.has_offset:
        units[:, 0] = (high - low).max(axis=1) / (grid.highest * most)
        units[:, 1] = low.min(axis=1) / -most
    else:
        lowest, highest = low.min(axis=1), high.max(axis=1)
        units[:, 0] = np.where(highest > -lowest, highest, lowest) / (grid.lowest * least)
    units *= np.float32(grid.reach)
    # A subnormal f16 is coarse, and rounding it down would clip the largest weights.
    tiny = np.abs(units) < 1024 * _F16_LEAST
    units[tiny] = np.copysign(np.ceil(np.abs(units[tiny]) / _F16_LEAST), units[tiny]) * _F16_LEAST
    return _as_f16(units).astype(np.float32)


def _round_band(ordered: Floats, units: Floats | None, factor: Factor, grid: Grid) -> _Band:
    columns, rows = ordered.shape
    band = _Band(
        np.empty((columns, rows), np.int8),
        np.empty((columns // grid.group, 2, rows), np.float32),
        np.empty((columns, rows), np.float32),
        np.zeros(rows, np.float32),
    )
    baseline = codec.simd_path() != "avx2"
    no_units = np.zeros((2, rows), np.float32)
    least, most = grid.scale_range or (0, 0)
    described = (grid.lowest, grid.highest, grid.uneven, grid.has_offset, units is not None, least, most)
    for panel in range(0, columns, _PANEL):
        from_earlier = factor.shares[panel : panel + _PANEL, :panel] @ band.errors[:panel]
        for start in range(panel, min(panel + _PANEL, columns), grid.group):
            group = slice(start, start + grid.group)
            carried = from_earlier[start - panel : group.stop - panel]
            if start > panel:
                carried += factor.shares[group, panel:start] @ band.errors[panel:start]
            _feedback.round_group(
                described,
                grid.trials,
                ordered[group],
                carried,
                np.ascontiguousarray(factor.shares[group, group]),
                factor.pivots[group],
                no_units if units is None else units[factor.order[start] // SUPER_BLOCK],
                band.errors[group],
                band.levels[group],
                band.scales[start // grid.group],
                band.loss,
                baseline,
            )
    return band


def _lay_out(band: _Band, units: Floats | None, factor: Factor, type: str, rows: int) -> Bytes:
    """The blocks of the band's first `rows`, which leaves out its padding."""
    grid, entry = GRIDS[type], FORMATS[type]
    places = np.argsort(factor.order)
    codes = band.levels.view(np.uint8)[places] + np.uint8(-grid.lowest)
    if grid.uneven:
        codes = _UNEVEN_CODES[codes]
    scales = band.scales[places[:: grid.group] // grid.group]
    held = np.zeros((rows, len(codes) // entry.block), codec.BLOCK_SCALES)
    if units is None:
        held["units"] = _as_f16(scales).transpose(2, 0, 1)[:rows]
    else:
        held["units"] = units.transpose(2, 0, 1)[:rows]
        ratios = scales.reshape(len(units), -1, *units.shape[1:]) / np.where(units == 0, 1, units)[:, None]
        held["integers"][..., : ratios.shape[1]] = np.rint(ratios).transpose(3, 0, 2, 1)[:rows]
    return codec.lay_out(held, codes[:, :rows].T, type)


def _transposed(rows: Floats) -> Floats:
    """Padded to whole lanes, and copied in strips that stay in the cache."""
    columns = np.empty((rows.shape[1], -(-len(rows) // _feedback.LANES) * _feedback.LANES), np.float32)
    columns[:, len(rows) :] = 0
    for start in range(0, len(rows), 16):
        strip = rows[start : start + 16]
        columns[:, start : start + len(strip)] = strip.T
    return columns


def _round_rows(rows: Floats, factor: Factor, type: str) -> tuple[Rounded, Floats]:
    """Also gives the errors, as [columns in rounding order, rows]."""
    grid = GRIDS[type]
    columns = _transposed(rows)
    with np.errstate(over="ignore", invalid="ignore"):
        units = _units(columns, grid) if grid.scale_range else None
        band = _round_band(columns[factor.order], units, factor, grid)
    blocks = _lay_out(band, units, factor, type, len(rows))
    return Rounded(blocks, band.loss[: len(rows)]), band.errors[:, : len(rows)]


def _coupled_bands(weights: Floats, factor: Factor, type: str, rows: Factor) -> Iterator[Rounded]:
    """The same idea along the other axis: a band of rows takes on the errors of the bands before it."""
    errors = np.empty_like(weights)
    places = np.argsort(factor.order)
    for start in range(0, len(weights), _feedback.LANES):
        band = slice(start, start + _feedback.LANES)
        # Rows of one band are rounded at once, so what they would pass among themselves is taken out.
        shift = np.linalg.inv(rows.shares[band, band]) @ (rows.shares[band, :start] @ errors[:start])
        rounded, own = _round_rows(weights[rows.order[band]] + shift, factor, type)
        errors[band] = own[places].T - shift
        yield rounded


def solve(weights: Floats, factor: Factor, type: str, rows: Factor | None = None) -> Rounded:
    """`factor` is that of the Hessian of the inputs, and `rows` that of the outputs, if it is known."""
    if not np.isfinite(weights).all():
        raise NonFiniteError("a weight is not finite")
    if rows is None:
        starts = range(0, len(weights), _BAND_ROWS)
        bands = [_round_rows(weights[at : at + _BAND_ROWS], factor, type)[0] for at in starts]
    else:
        bands = list(_coupled_bands(weights, factor, type, rows))
    places = slice(None) if rows is None else np.argsort(rows.order)
    blocks = np.concatenate([band.blocks for band in bands])
    return Rounded(blocks[places], np.concatenate([band.loss for band in bands])[places])
