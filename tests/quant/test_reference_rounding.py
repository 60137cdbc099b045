"""q8_0, q4_0 and the float types have one right answer, byte for byte."""

import numpy as np
import pytest

from ggufsmith.quant import codec
from support import packing

TYPES = ("q8_0", "q4_0")


@pytest.mark.parametrize("path", packing.PATHS)
@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16"])
@pytest.mark.parametrize("type", TYPES)
def test_bytes_equal_ggufs(type, dtype, path):
    values = np.concatenate([packing.lifelike(64, 256), *map(packing.awkward, range(8))])
    stored, exact = packing.stored_as(values, dtype)
    expected = packing.gguf_pack(exact, type)
    np.testing.assert_array_equal(packing.on_path(path, stored, type).blocks, expected)
    np.testing.assert_array_equal(packing.on_path(path, np.asfortranarray(stored), type).blocks, expected)


@pytest.mark.parametrize("type", TYPES)
def test_bytes_equal_ggmls(type):
    stored, exact = packing.stored_as(packing.lifelike(256, 1024), "bf16")
    np.testing.assert_array_equal(codec.pack(stored, type), packing.ggml_pack(exact, type))


@pytest.mark.parametrize("path", packing.PATHS)
@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_every_finite_16_bit_float_widens_and_copies_exactly(dtype, path):
    patterns = np.arange(1 << 16, dtype=np.uint16)
    stored = patterns.view(np.float16) if dtype == "f16" else patterns
    exact = (
        stored.astype(np.float32) if dtype == "f16" else (patterns.astype(np.uint32) << 16).view(np.float32)
    )
    stored, exact = stored[None, np.isfinite(exact)], exact[None, np.isfinite(exact)]
    assert packing.on_path(path, stored, "f32").blocks.tobytes() == exact.tobytes()
    copied = packing.on_path(path, stored, dtype)
    assert copied.blocks.tobytes() == stored.tobytes()
    assert packing.same_bits(copied.decoded, exact)


@pytest.mark.parametrize("path", packing.PATHS)
@pytest.mark.parametrize(("type", "limit"), [("f16", 65520), ("bf16", 3.39e38)])
def test_narrowing_rounds_to_nearest_even(type, limit, path):
    # Every sign, exponent and upper mantissa, with lower bits on and around each place where a tie can fall.
    upper = np.arange(1 << 16, dtype=np.uint32) << 16
    lower = np.array([0, 1, 0xFFF, 0x1000, 0x1001, 0x2000, 0x3000, 0x4000, 0x7FFF, 0x8000, 0x8001], np.uint32)
    values = (upper[:, None] | lower).view(np.float32)
    values = values[np.abs(values) < limit][None]
    np.testing.assert_array_equal(packing.on_path(path, values, type).blocks, packing.gguf_pack(values, type))


@pytest.mark.parametrize("type", ["tq1_0", "tq2_0"])
def test_ternary_types_are_ggufs(type):
    stored, exact = packing.stored_as(packing.lifelike(4, 512), "bf16")
    blocks = codec.pack(np.asfortranarray(stored), type)
    np.testing.assert_array_equal(blocks, packing.gguf_pack(exact, type))
    np.testing.assert_array_equal(codec.unpack(blocks, type), packing.ggml_unpack(blocks, type))
