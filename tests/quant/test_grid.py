"""Weights that are already 4-bit integers times a scale keep their integers in q4_0."""

import numpy as np
import pytest

from ggufsmith.quant import codec
from support import packing


def on_grid(seed=0):
    """A block in each row. Their ranges are every one that a quantizer can leave, with or without -8."""
    random = np.random.default_rng(seed)
    rows = []
    for low in range(-8, 1):
        for high in range(1, 8):
            for _ in range(4):
                rows.append(random.permutation([low, high, 1, *random.integers(low, high + 1, 29)]))
    integers = np.array(rows)
    scales = random.lognormal(-5, 1, (len(rows), 1)).astype(np.float16).astype(np.float32)
    return integers, (integers * scales).astype(np.float32)


def integers_of(blocks):
    return np.concatenate([blocks[:, 2:] & 15, blocks[:, 2:] >> 4], axis=1).astype(int) - 8


@pytest.mark.parametrize("path", packing.PATHS)
@pytest.mark.parametrize("importance", [None, packing.lifelike_importance(32)], ids=["plain", "weighted"])
def test_decoded_integers_come_back_exactly(importance, path):
    integers, values = on_grid()
    kept = packing.on_path(path, values, "q4_0", importance, keep_grid=True)
    np.testing.assert_array_equal(integers_of(kept.blocks), integers)
    np.testing.assert_array_equal(kept.decoded, values)
    assert (codec.unpack(codec.pack(values, "q4_0"), "q4_0") != values).any(axis=1).mean() > 0.5


@pytest.mark.parametrize("path", packing.PATHS)
@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_integers_survive_rounding_to_16_bits(dtype, path):
    integers, values = on_grid()
    stored, _ = packing.stored_as(values * np.float32(1.2345), dtype)
    kept = packing.on_path(path, stored, "q4_0", keep_grid=True)
    np.testing.assert_array_equal(integers_of(kept.blocks), integers)
    # bf16 moves a weight by 2 ** -8 of itself at most, and the scale that is fitted to them as much.
    np.testing.assert_allclose(kept.decoded, values * 1.2345, rtol=2**-7)
    assert not np.allclose(codec.unpack(codec.pack(stored, "q4_0"), "q4_0"), values * 1.2345, rtol=2**-7)
    assert codec.on_q4_0_grid(stored)


@pytest.mark.kernels
def test_negative_scales_and_common_factors_are_exact():
    _, values = on_grid()
    thirds = np.resize(np.float32([3, -6, 0, 6]), (1, 32)) * np.float32(np.float16(0.01001))
    for rows in (-values, thirds):
        np.testing.assert_array_equal(codec.unpack(codec.pack(rows, "q4_0", keep_grid=True), "q4_0"), rows)


@pytest.mark.parametrize("path", packing.PATHS)
def test_other_blocks_get_the_reference_rounding(path):
    _, values = on_grid()
    values[::2] = packing.lifelike(len(values) // 2, 32)
    values[2] = np.resize([-8, 8, 1], 32)
    values[4] = 0
    blocks = packing.on_path(path, values, "q4_0", keep_grid=True).blocks
    np.testing.assert_array_equal(blocks[::2], packing.gguf_pack(values[::2], "q4_0"))
    np.testing.assert_array_equal(codec.unpack(blocks[1::2], "q4_0"), values[1::2])


@pytest.mark.kernels
def test_keeping_the_grid_never_harms_awkward_blocks():
    values = np.concatenate([packing.awkward(seed) for seed in range(4)])
    kept, rounded = (
        codec.compare(codec.pack(values, "q4_0", None, keep), "q4_0", values) for keep in (True, False)
    )
    # A block counts as on its grid within bf16's rounding, whose square this is, doubled.
    assert (kept[0] <= rounded[0] + rounded[1] * 2**-15).all()


@pytest.mark.kernels
def test_the_probe_passes_only_a_grid():
    _, values = on_grid()
    assert codec.on_q4_0_grid(values)
    assert codec.on_q4_0_grid(np.concatenate([values, np.zeros((1000, 32), np.float32)]))
    eight_bit = codec.unpack(codec.pack(packing.lifelike(8, 256), "q8_0"), "q8_0")
    others = (packing.lifelike(8, 256), eight_bit, values * 0, values * np.nan, values * 1e12, values[:, :31])
    assert not any(map(codec.on_q4_0_grid, others))
