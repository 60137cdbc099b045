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


class _Groups(NamedTuple):
    """Arrays of [groups, size, size], in the factor's order of groups. See `Group` in csrc/codebooks."""

    # [groups, size]: the columns by whole octets, and the place among those of each of the factor's.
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
    backwards = np.take_along_axis(root, picked[:, None, ::-1], axis=2)
    root = np.linalg.qr(backwards).R[:, ::-1, ::-1]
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


def _units(columns: Floats, weights: Floats, book: Codebook) -> Floats:
    """[super-blocks, rows]: each block's d, from `likely_scale` of csrc/codebooks for its widest group."""
    squares = np.square(columns).reshape(-1, book.group, columns.shape[1])
    second = weights @ squares
    fourth = weights @ np.square(squares, out=squares)
    likely = (fourth / np.where(second == 0, 1, second)).reshape(
        len(columns) // SUPER_BLOCK, -1, columns.shape[1]
    )
    top = book.usual_level * book.gain * (2 * book.top_scale + 1)
    return storable_units(np.sqrt(likely.max(axis=1)) * (book.reach / top))


class CodewordRounding:
    """Rounds bands of rows to one codebook type."""

    def __init__(self, factor: Factor, type: str) -> None:
        self._factor, self._type, self._book = factor, type, CODEBOOK_TYPES[type]
        self._tables = codec.codebook_tables(type)
        self._groups = _by_octets(factor)
        pivots = factor.pivots[np.argsort(factor.order)].reshape(-1, 1, factor.group)
        # As in `likely_scale`, every column counts for something.
        self._weights = pivots / pivots.mean(axis=2, keepdims=True) + np.float32(0.1)

    def __call__(self, columns: Floats) -> Band:
        factor, book, groups = self._factor, self._book, self._groups
        rows, path = columns.shape[1], codec.simd_path()
        units = _units(columns, self._weights, book)
        ordered = columns[factor.order]
        errors = np.empty_like(ordered)
        codes = np.empty((len(groups.columns), 2, book.group // OCTET, rows), np.int32)
        scales = np.empty((len(groups.columns), rows), np.int32)
        values, losses = np.empty((book.group, rows), np.float32), np.empty(scales.shape, np.float32)
        for index, (group, carried) in enumerate(carried_errors(factor, errors)):
            _codebooks.round_group(
                path,
                self._tables,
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
        return Band(self._lay_out(to_f16(units), scales, codes), errors, losses.sum(axis=0))

    def _lay_out(
        self, units: NDArray[np.float16], scales: NDArray[np.int32], codes: NDArray[np.int32]
    ) -> NDArray[np.uint8]:
        columns, rows = self._groups.columns, units.shape[1]
        octets = np.argsort(columns[:, ::OCTET], axis=None)
        words, signs = (codes[:, part].reshape(-1, rows)[octets] for part in range(2))
        blocks = np.empty((rows, row_bytes(self._type, columns.size)), np.uint8)
        scales = scales[np.argsort(columns[:, 0])]
        _codebooks.lay_out(
            self._tables, units.T.copy(), scales.T.copy(), words.T.copy(), signs.T.copy(), blocks
        )
        return blocks
