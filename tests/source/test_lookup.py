"""The C loop that decodes one-byte codes, against numpy."""

import numpy as np
import pytest

from ggufsmith.quant import _lookup

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize(("columns", "run"), [(1, 1), (37, 1), (37, 8), (37, 37), (37, 100), (300, 128)])
@pytest.mark.parametrize("with_zeros", [False, True])
def test_equals_numpy(columns, run, with_zeros):
    random = np.random.default_rng(columns * run)
    codes = random.integers(256, size=(5, columns), dtype=np.uint8)
    table = random.standard_normal(256, np.float32)
    zeros, scales = random.standard_normal((2, 5, -(-columns // run)), np.float32)
    out = np.empty(codes.shape, np.float32)
    _lookup.decode(codes, table, zeros if with_zeros else zeros[:0], scales, out, columns, run)
    group = np.arange(columns) // run
    assert np.array_equal(out, (table[codes] - zeros[:, group] * with_zeros) * scales[:, group])


@pytest.mark.parametrize(
    ("table", "zeros", "scales", "out", "columns", "run"),
    [(255, 0, 4, 16, 8, 4), (256, 3, 4, 16, 8, 4), (256, 0, 3, 16, 8, 4), (256, 0, 4, 15, 8, 4),
     (256, 0, 4, 16, 7, 4), (256, 0, 4, 16, 0, 4), (256, 0, 4, 16, 8, 0)],
)  # fmt: skip
def test_sizes_that_disagree_are_refused(table, zeros, scales, out, columns, run):
    floats = (np.zeros(count, np.float32) for count in (table, zeros, scales, out))
    with pytest.raises(ValueError, match="disagree"):
        _lookup.decode(np.zeros(16, np.uint8), *floats, columns, run)
