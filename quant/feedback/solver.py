"""Rounds a matrix to ggml blocks so that its products with typical inputs change least."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggufsmith.quant import _feedback, codec
from ggufsmith.quant.errors import NonFiniteError
from ggufsmith.quant.feedback.bands import Band, carried_errors, storable_units, to_f16
from ggufsmith.quant.feedback.codewords import CodewordRounding
from ggufsmith.quant.feedback.factoring import Factor
from ggufsmith.quant.feedback.grids import SUPER_BLOCK, UNEVEN_LEVELS, Floats, Grid
from ggufsmith.quant.formats import FORMATS, GRIDS

Bytes = NDArray[np.uint8]
_Rounding = Callable[[Floats], Band]

_BAND_ROWS = 512
# An uneven level's place in the table, by its distance from the lowest.
_UNEVEN_CODES = np.searchsorted(UNEVEN_LEVELS, np.arange(256) + UNEVEN_LEVELS[0]).astype(np.uint8)


class Rounded(NamedTuple):
    blocks: Bytes
    # Each row's `e' H e`, under the damped Hessian.
    loss: Floats


class _Chosen(NamedTuple):
    """Some rows, transposed, with their columns in rounding order."""

    levels: NDArray[np.int8]
    scales: Floats
    errors: Floats
    loss: Floats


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
    return storable_units(units * np.float32(grid.reach))


def _choose(ordered: Floats, units: Floats | None, factor: Factor, grid: Grid) -> _Chosen:
    columns, rows = ordered.shape
    band = _Chosen(
        np.empty((columns, rows), np.int8),
        np.empty((columns // grid.group, 2, rows), np.float32),
        np.empty((columns, rows), np.float32),
        np.zeros(rows, np.float32),
    )
    baseline = codec.simd_path() != "avx2"
    no_units = np.zeros((2, rows), np.float32)
    least, most = grid.scale_range or (0, 0)
    described = (grid.lowest, grid.highest, grid.uneven, grid.has_offset, units is not None, least, most)
    for group, carried in carried_errors(factor, band.errors):
        _feedback.round_group(
            described,
            grid.trials,
            ordered[group],
            carried,
            np.ascontiguousarray(factor.shares[group, group]),
            factor.pivots[group],
            no_units if units is None else units[factor.order[group.start] // SUPER_BLOCK],
            band.errors[group],
            band.levels[group],
            band.scales[group.start // grid.group],
            band.loss,
            baseline,
        )
    return band


def _lay_out(band: _Chosen, units: Floats | None, factor: Factor, grid: Grid, type: str) -> Bytes:
    entry, rows = FORMATS[type], len(band.loss)
    places = np.argsort(factor.order)
    codes = band.levels.view(np.uint8)[places] + np.uint8(-grid.lowest)
    if grid.uneven:
        codes = _UNEVEN_CODES[codes]
    scales = band.scales[places[:: grid.group] // grid.group]
    held = np.zeros((rows, len(codes) // entry.block), codec.BLOCK_SCALES)
    if units is None:
        held["units"] = to_f16(scales).transpose(2, 0, 1)
    else:
        held["units"] = units.transpose(2, 0, 1)
        ratios = scales.reshape(len(units), -1, *units.shape[1:]) / np.where(units == 0, 1, units)[:, None]
        held["integers"][..., : ratios.shape[1]] = np.rint(ratios).transpose(3, 0, 2, 1)
    return codec.lay_out(held, codes.T, type)


def _round_to_grid(factor: Factor, grid: Grid, type: str, columns: Floats) -> Band:
    units = _units(columns, grid) if grid.scale_range else None
    chosen = _choose(columns[factor.order], units, factor, grid)
    return Band(_lay_out(chosen, units, factor, grid, type), chosen.errors, chosen.loss)


def _transposed(rows: Floats) -> Floats:
    """Padded to whole lanes, and copied in strips that stay in the cache."""
    columns = np.empty((rows.shape[1], -(-len(rows) // _feedback.LANES) * _feedback.LANES), np.float32)
    columns[:, len(rows) :] = 0
    for start in range(0, len(rows), 16):
        strip = rows[start : start + 16]
        columns[:, start : start + len(strip)] = strip.T
    return columns


def _round_rows(rows: Floats, rounding: _Rounding) -> tuple[Rounded, Floats]:
    """Also gives the errors, as [columns in rounding order, rows]."""
    with np.errstate(over="ignore", invalid="ignore"):
        band = rounding(_transposed(rows))
    return Rounded(band.blocks[: len(rows)], band.loss[: len(rows)]), band.errors[:, : len(rows)]


def _coupled_bands(weights: Floats, factor: Factor, rounding: _Rounding, rows: Factor) -> Iterator[Rounded]:
    """The same idea along the other axis: a band of rows takes on the errors of the bands before it."""
    errors = np.empty_like(weights)
    places = np.argsort(factor.order)
    for start in range(0, len(weights), _feedback.LANES):
        band = slice(start, start + _feedback.LANES)
        # Rows of one band are rounded at once, so what they would pass among themselves is taken out.
        shift = np.linalg.inv(rows.shares[band, band]) @ (rows.shares[band, :start] @ errors[:start])
        rounded, own = _round_rows(weights[rows.order[band]] + shift, rounding)
        errors[band] = own[places].T - shift
        yield rounded


def solve(weights: Floats, factor: Factor, type: str, rows: Factor | None = None) -> Rounded:
    """`factor` is that of the Hessian of the inputs, and `rows` that of the outputs, if it is known."""
    if not np.isfinite(weights).all():
        raise NonFiniteError("a weight is not finite")
    grid = GRIDS[type]
    rounding: _Rounding = (
        functools.partial(_round_to_grid, factor, grid, type)
        if isinstance(grid, Grid)
        else CodewordRounding(factor, type)
    )
    if rows is None:
        starts = range(0, len(weights), _BAND_ROWS)
        bands = [_round_rows(weights[at : at + _BAND_ROWS], rounding)[0] for at in starts]
    else:
        bands = list(_coupled_bands(weights, factor, rounding, rows))
    places = slice(None) if rows is None else np.argsort(rows.order)
    blocks = np.concatenate([band.blocks for band in bands])
    return Rounded(blocks[places], np.concatenate([band.loss for band in bands])[places])
