"""Whether a file's weights are as large as the source's, in a stretch of a row or in a whole matrix.

The drift is the sum of the errors times their weights. Over the weights' energy, it is how far the slope of
the file against the source is from 1. Rounding errors fall on both sides, so an encoder that keeps the
weights' size leaves no drift, and one that shrinks them for the least error leaves minus its squared error.
Whatever zeroes, scales, moves or scrambles weights leaves far more, however coarse the type.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggufsmith.commands.verify import bounds
from ggufsmith.commands.verify.bounds import RUN, Rounding, Sums
from ggufsmith.quant.formats import Format

_STANDARD_ERRORS = 6.5
# The slope that clipping may cost besides, in a row and in a matrix. Encoders clip more if they know which
# columns count.
_ROW_PLAY = {False: 0.04, True: 0.15}
_MATRIX_PLAY = {False: 0.01, True: 0.04}
_SCATTERED_PLAY = 0.35
# Where one column outweighs all others, a block of 256 may grow by a fifth to fit it.
_ROW_STRETCH = 0.25
# About the most that error feedback multiplies a row's squared error by.
_FEEDBACK_ERRORS = 25


class Totals(NamedTuple):
    """Sums over the runs of each stretch of weights."""

    error: Sums
    energy: Sums
    peak_squares: Sums
    drift: Sums
    # The drift's variance, if errors fell at random.
    variance: Sums
    weights: Sums

    @property
    def slope(self) -> Sums:
        slope: Sums = 1 + self.drift / self.energy
        return slope


def totals(sums: NDArray[np.float32], runs: int) -> Totals:
    """Of `codec.examine`'s result, for each stretch of so many runs."""
    error, energy, peak, drift = sums[:4].reshape(4, -1, runs)
    return Totals(
        np.einsum("ij->i", error),
        np.einsum("ij->i", energy),
        np.einsum("ij,ij->i", peak, peak),
        np.einsum("ij->i", drift),
        np.einsum("ij,ij->i", error, energy) / RUN,
        np.full(len(error), runs * RUN, np.float32),
    )


def is_askew(
    found: Totals, entry: Format, rounding: Rounding, *, whole_matrix: bool, leeway: float = 1.0
) -> NDArray[Any]:
    """Which stretches have a slope that no encoder leaves. A `leeway` under 1 narrows the limits."""
    weighted = rounding is not Rounding.NEAREST or entry.levels is None
    play = (_MATRIX_PLAY if whole_matrix else _ROW_PLAY)[weighted] * found.energy
    expected, variance = bounds.expected_error(entry, found.peak_squares, found.energy), found.variance
    if rounding is Rounding.IMPORTANCE and not whole_matrix:
        # What uneven importance costs, it costs every row.
        usual = np.median(np.nan_to_num(found.error / found.energy))
        expected = np.maximum(expected, min(1.5 * usual, 0.4) * found.energy)
    # Damage must not excuse itself by the error that it makes.
    honest = np.minimum(found.error, (2 if whole_matrix else 1.3) * expected)
    if rounding is Rounding.ERROR_FEEDBACK:
        most = _FEEDBACK_ERRORS * np.maximum(expected, expected.mean())
        variance = variance * np.fmin(1, most / found.error)
    elif entry.levels is None:
        # Nor by a variance above that of zeros, which would hide a misplaced row in a one-bit type.
        variance = variance * np.fmin(1, found.energy / found.error)
    slack = leeway * np.hypot(play, _STANDARD_ERRORS * np.sqrt(variance))
    slack += 2 * bounds.grain(entry) * np.sqrt(found.energy * found.weights)
    above = (
        np.maximum(slack, leeway * _ROW_STRETCH * found.energy) if weighted and not whole_matrix else slack
    )
    askew: NDArray[Any] = (found.drift > 0.2 * honest + above) | (found.drift < -honest - slack)
    return askew


def is_excused(found: Totals, own: Totals, entry: Format, rounding: Rounding) -> bool:
    """Whether a matrix may have its slope after all, given how our own plain rounding does on it."""
    if is_askew(own, entry, rounding, whole_matrix=True, leeway=0.5):
        return True
    # Very uneven importance moves each block's scale its own way, which scaling a matrix does not.
    allowed = min(2 * (_scatter(found) - _scatter(own)), _SCATTERED_PLAY**2)
    return rounding is not Rounding.NEAREST and bool((found.slope - own.slope) ** 2 <= allowed)


def _scatter(found: Totals) -> float:
    """The squared relative error that would be left if the slope were put right."""
    return float((found.error / found.energy - (found.slope - 1) ** 2) / found.slope**2)
