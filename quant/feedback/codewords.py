"""Error feedback for the codebook types, which round eight neighbouring weights at once.

The factor orders the columns within a group one by one, which would part a codeword. But given the earlier
groups' errors, a group's share of the loss is `(target - value)' A (target - value)` in any order. So each
`A` is factored again, by whole octets, and the same factor serves these types and the others.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggufsmith.quant import _codebooks, codec
from ggufsmith.quant.codebooks import OCTET, Codebook
from ggufsmith.quant.feedback.bands import Band, carried_errors, storable_units, to_f16
from ggufsmith.quant.feedback.factoring import Factor
from ggufsmith.quant.feedback.grids import SUPER_BLOCK, Floats
from ggufsmith.quant.formats import CODEBOOK_TYPES, row_bytes

# The share of the rows' shrinkage that is undone. Noise in a matrix's outputs partly cancels further on,
# whereas shrinkage adds up over the experts and the layers.
RESTORED = 0.75
_LEAST_STRETCH, _MOST_STRETCH = 0.9, 1.25


class _Groups(NamedTuple):
    """Arrays of [groups, size, size], in the factor's order of groups. See `Group` in csrc/codebooks."""

    # [groups, size]: the columns by whole octets, and the place among those of each column of the factor.
    columns: NDArray[np.intp]
    places: NDArray[np.intp]
    # From what earlier groups pass on, to how far that moves the targets.
    to_targets: Floats
    root: Floats
    feedback: Floats


def _by_octets(factor: Factor) -> _Groups:
    size = factor.group
    order = factor.order.reshape(-1, size)
    each = np.arange(len(order))
    within = (each * size)[:, None] + np.arange(size)
    shares = factor.shares[within[:, :, None], within[:, None]].astype(np.float64)
    root = np.sqrt(factor.pivots).reshape(-1, size, 1) * shares

    natural = np.argsort(order, axis=1).reshape(len(order), -1, OCTET)
    importance = np.square(root).sum(axis=1)[each[:, None, None], natural].sum(axis=2)
    picked = natural[each[:, None], np.argsort(-importance, axis=1, kind="stable")].reshape(-1, size)
    # Unlike Cholesky's method, this cannot fail. Reversing both axes makes the triangle a lower one.
    root = np.linalg.qr(np.take_along_axis(root, picked[:, None, ::-1], axis=2), mode="r")[:, ::-1, ::-1]
    same_octet = np.arange(size)[:, None] // OCTET == np.arange(size) // OCTET
    to_targets = np.take_along_axis(np.linalg.inv(shares), picked[:, :, None], axis=1)
    return _Groups(
        np.take_along_axis(order, picked, axis=1),
        np.argsort(picked, axis=1),
        *(
            np.ascontiguousarray(matrices, np.float32)
            for matrices in (to_targets, root, np.linalg.solve(root * same_octet, root))
        ),
    )


def _units(columns: Floats, book: Codebook) -> Floats:
    """[super-blocks, rows]: each block's d, from `likely_scale` of csrc/codebooks for its widest group."""
    squares = np.square(columns).reshape(-1, SUPER_BLOCK // book.group, book.group, columns.shape[1])
    second = squares.sum(axis=2)
    fourth = np.square(squares, out=squares).sum(axis=2)
    widest = np.sqrt((fourth / np.where(second == 0, 1, second)).max(axis=1))
    return storable_units(widest * (book.reach / book.usual_level / book.gain / (2 * book.top_scale + 1)))


class CodewordRounding:
    """Rounds bands of rows to one codebook type."""

    def __init__(self, factor: Factor, type: str) -> None:
        self._factor, self._type, self._book = factor, type, CODEBOOK_TYPES[type]
        self._tables = codec.codebook_tables(type)
        self._groups = _by_octets(factor)

    def __call__(self, columns: Floats) -> Band:
        factor, book, groups = self._factor, self._book, self._groups
        rows, path = columns.shape[1], codec.simd_path()
        units = _units(columns, book)
        ordered = columns[factor.order]
        errors = np.empty_like(ordered)
        codes = np.empty((len(groups.columns), 2, book.group // OCTET, rows), np.int32)
        scales = np.empty((len(groups.columns), rows), np.int32)
        values, losses = np.empty((book.group, rows), np.float32), np.empty(scales.shape, np.float32)
        for index, (group, carried) in enumerate(carried_errors(factor, errors)):
            _codebooks.round_group(
                path,
                self._tables,
                book.feedback_trials,
                book.finalists,
                columns[groups.columns[index]] + groups.to_targets[index] @ carried,
                groups.root[index],
                groups.feedback[index],
                units[factor.order[group.start] // SUPER_BLOCK],
                values,
                codes[index],
                scales[index],
                losses[index],
            )
            np.subtract(ordered[group], values[groups.places[index]], out=errors[group])

        stretch, loss = self._stretch(ordered, errors, losses.sum(axis=0))
        errors = ordered - (ordered - errors) * stretch
        return Band(self._lay_out(to_f16(units * stretch), scales, codes), errors, loss)

    def _stretch(self, weights: Floats, errors: Floats, loss: Floats) -> tuple[Floats, Floats]:
        """What to multiply each row's units by, so that its outputs keep their size, and the loss then."""
        factor = self._factor
        pulled = factor.shares.T @ (factor.pivots[:, None] * (factor.shares @ weights))
        ww, we = np.einsum("cr,cr->r", pulled, weights), np.einsum("cr,cr->r", pulled, errors)
        qe, qw = we - loss, ww - we
        qq = qw - qe
        with np.errstate(divide="ignore"):
            more = np.nan_to_num((1 - RESTORED) * qe / qq + RESTORED * we / qw)
        more = more.clip(_LEAST_STRETCH - 1, _MOST_STRETCH - 1)
        return 1 + more, loss - 2 * more * qe + more**2 * qq

    def _lay_out(
        self, units: NDArray[np.float16], scales: NDArray[np.int32], codes: NDArray[np.int32]
    ) -> NDArray[np.uint8]:
        columns, rows = self._groups.columns, units.shape[1]
        octets = np.argsort(columns[:, ::OCTET], axis=None)
        words, signs = (codes[:, part].reshape(-1, rows)[octets] for part in range(2))
        blocks = np.empty((rows, row_bytes(self._type, columns.size)), np.uint8)
        by_row = (each.T.copy() for each in (scales[np.argsort(columns[:, 0])], words, signs))
        _codebooks.lay_out(self._tables, units.T.copy(), next(by_row), next(by_row), next(by_row), blocks)
        return blocks
