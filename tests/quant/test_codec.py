"""Shapes, strides, faults and comparison, which all types share."""

import numpy as np
import pytest

from ggufsmith.errors import UnsupportedError, UsageError
from ggufsmith.quant import codec, formats
from ggufsmith.quant.errors import NonFiniteError, RangeError
from support import packing

IN_C = (*formats.FLOAT_TYPES, *formats.KERNEL_TYPES)


def layouts(a):
    """The same matrix, lying in memory in every way that a view can leave it."""
    yield np.asfortranarray(a)
    yield np.pad(a, ((0, 0), (3, 2)))[:, 3:-2]
    yield np.pad(a.T, ((0, 0), (1, 4)))[:, 1:-4].T
    yield np.repeat(a, 2, axis=1)[:, ::2]
    yield a[::-1, ::-1].copy()[::-1, ::-1]
    yield np.frombuffer(b"\0" + a.tobytes(), a.dtype, offset=1).reshape(a.shape)


@pytest.mark.kernels
@pytest.mark.parametrize("path", codec.SIMD_PATHS)
@pytest.mark.parametrize("type", IN_C)
def test_layout_in_memory_changes_nothing(type, path, monkeypatch):
    monkeypatch.setenv(codec.SIMD_VARIABLE, path)
    block = formats.FORMATS[type].block
    widths = {1: (1, 7, 300), 32: (32, 96, 352), 64: (64, 192, 320), 256: (256, 512, 768)}[block]
    for rows, cols, dtype in zip((139, 19, 3), widths, ("bf16", "f32", "f16"), strict=True):
        stored, exact = packing.stored_as(
            packing.lifelike(rows if block < 256 else rows // 4 + 1, cols), dtype
        )
        for importance in (None, packing.lifelike_importance(cols)):
            expected = np.concatenate([codec.pack(row[None], type, importance) for row in exact])
            np.testing.assert_array_equal(codec.pack(stored, type, importance), expected)
            for src in layouts(stored):
                framed = np.full((len(src), expected.shape[1] + 5), 0xA5, np.uint8)
                codec.pack_into(src, framed[:, 2:-3], type, importance)
                np.testing.assert_array_equal(
                    framed, np.pad(expected, ((0, 0), (2, 3)), constant_values=0xA5)
                )


@pytest.mark.kernels
@pytest.mark.parametrize("type", formats.ENCODABLE)
@pytest.mark.parametrize("shape", [(0, 256), (3, 0), (2, 0, 256)])
def test_empty_arrays_stay_empty(type, shape):
    assert codec.unpack(codec.pack(np.zeros(shape, np.float32), type), type).shape == shape


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16"])
def test_to_f32_takes_any_shape_and_keeps_nans(dtype):
    values = packing.lifelike(24, 70)
    values[5, 9], values[20, 69] = np.nan, -np.inf
    stored, exact = packing.stored_as(values, dtype)
    for src in layouts(stored):
        np.testing.assert_array_equal(codec.to_f32(src), exact)
        np.testing.assert_array_equal(codec.to_f32(src, np.empty((70, 24), np.float32).T), exact)
    for view in (lambda a: a.reshape(4, 6, 70).transpose(2, 0, 1), lambda a: a[:, 3], lambda a: a[2, 3, ...]):
        np.testing.assert_array_equal(codec.to_f32(view(stored)), view(exact))


@pytest.mark.parametrize("path", packing.PATHS)
@pytest.mark.parametrize("type", IN_C)
def test_compare_sums_each_run_of_32(type, path):
    stored, exact = packing.stored_as(
        packing.lifelike(21, {256: 512, 64: 320}.get(formats.FORMATS[type].block, 352)), "f16"
    )
    for src in (stored, np.asfortranarray(stored), np.pad(stored, ((0, 0), (0, 1)))[:, :-1]):
        _, decoded, sums = packing.on_path(path, src, type)
        errors, runs = ((a).astype(np.float64).reshape(21, -1, 32) for a in (decoded - exact, exact))
        expected = [np.square(errors).sum(axis=2), np.square(runs).sum(axis=2), np.abs(runs).max(axis=2)]
        np.testing.assert_allclose(sums[:3], expected, rtol=1e-5)
        assert (np.abs(sums[3] - (errors * runs).sum(axis=2)) <= 1e-5 * np.sqrt(sums[0] * sums[1])).all()


@pytest.mark.kernels
@pytest.mark.parametrize("path", codec.SIMD_PATHS)
@pytest.mark.parametrize("shared", [16, 32])
def test_examine_finds_the_widest_gap_between_weights_that_changed_places(shared, path, monkeypatch):
    monkeypatch.setenv(codec.SIMD_VARIABLE, path)
    values, noise = np.random.default_rng(0).standard_normal((2, 5, 352), np.float32)
    blocks = codec.pack(values + noise / 8, "q4_0")
    weights, levels = (a.reshape(5, 11, -1, shared, 1) for a in (values, codec.unpack(blocks, "q4_0")))
    gaps = ((weights - weights.swapaxes(3, 4)) * (levels < levels.swapaxes(3, 4))).max(axis=(2, 3, 4))
    assert gaps.any()
    np.testing.assert_array_equal(codec.examine(blocks, "q4_0", values, shared)[4], gaps)


@pytest.mark.kernels
def test_compare_shows_a_nan_only_in_its_run():
    values = packing.lifelike(2, 256)
    blocks = codec.pack(values, "q8_0")
    blocks[1, 34:36] = 0xFF
    assert np.argwhere(np.isnan(codec.compare(blocks, "q8_0", values))).tolist() == [[0, 1, 1]]


@pytest.mark.parametrize("path", packing.PATHS)
@pytest.mark.parametrize("type", IN_C)
def test_a_non_finite_value_is_found_anywhere(type, path):
    random = np.random.default_rng(0)
    for dtype in ("f32", "f16", "bf16"):
        for bad in (np.nan, -np.nan, np.inf, -np.inf):
            stored, _ = packing.stored_as(packing.lifelike(3, 256), dtype)
            poison = np.float32(bad).view(np.uint32) >> 16 if dtype == "bf16" else bad
            stored.flat[random.integers(stored.size)] = poison
            with pytest.raises(NonFiniteError):
                packing.on_path(path, stored if bad > 0 else np.asfortranarray(stored), type)


@pytest.mark.parametrize("path", packing.PATHS)
@pytest.mark.parametrize(
    ("type", "first_too_large"),
    [("f16", 65520), ("q8_0", 65520 * 127), ("q4_0", 65520 * 8), ("bf16", 2**128 - 2**119)],
)
def test_overflow_starts_exactly_where_the_format_ends(type, first_too_large, path):
    values = np.zeros((1, 32), np.float32)
    values[0, 17] = -np.nextafter(np.float32(first_too_large), np.float32(0))
    assert np.isfinite(packing.on_path(path, values, type).decoded).all()
    values[0, 17] = -np.float32(first_too_large)
    with pytest.raises(RangeError):
        packing.on_path(path, values, type)


@pytest.mark.kernels
@pytest.mark.parametrize("type", [type for type in formats.ENCODABLE if type not in ("f32", "bf16", "mxfp4")])
def test_growing_values_are_stored_well_until_they_are_refused(type):
    values = packing.lifelike(2, 256)

    def relative_error(scaled, shortfall=1):
        blocks = codec.pack(scaled / np.float32(shortfall), type)
        error, energy, _ = codec.compare(blocks, type, scaled).sum(axis=(1, 2), dtype=np.float64)
        return error / energy

    # Scaling changes only how the f16 scales round, which moves the error of so few blocks by under a half.
    # A ternary type's error is so large that half as much again would let blocks of zeros pass.
    usual = relative_error(values)
    bound = min(1.5 * usual, (1 + usual) / 2)
    with pytest.raises(RangeError, match="overflows"):
        for power in np.arange(1, 50, 0.25):
            assert relative_error(values * np.float32(2**power)) < bound
    # A fault: the scales stop growing, where the values should be refused.
    assert relative_error(values, shortfall=16) > bound
    with pytest.raises(RangeError):
        codec.pack(values * np.float32(1e38), type)


ROWS = np.zeros((2, 32), np.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: codec.pack(ROWS, "q4_k"), "do not divide"),
        (lambda: codec.pack(ROWS, "q9"), "not a ggml type"),
        (lambda: codec.pack(ROWS, "q8_1"), "cannot write"),
        (lambda: codec.pack(ROWS.astype(np.float64), "q8_0"), "not float64"),
        (lambda: codec.pack(ROWS.astype(">f4"), "q8_0"), "must be f32"),
        (lambda: codec.pack(ROWS, "q4_0", np.ones(31)), "importance has shape"),
        (lambda: codec.pack(ROWS, "q4_0", -np.ones(32)), "not negative"),
        (lambda: codec.pack(ROWS, "q4_0", np.full(32, np.nan)), "finite"),
        (lambda: codec.pack_into(ROWS, np.zeros((2, 33), np.uint8), "q8_0"), r"shape \(2, 34\)"),
        (lambda: codec.unpack(np.zeros((2, 33), np.uint8), "q8_0"), "do not divide"),
        (lambda: codec.unpack(np.zeros((2, 34), np.uint8), "q8_0", ROWS[:1]), "output must be"),
    ],
)
def test_misuse_is_explained(call, message):
    with pytest.raises(UsageError, match=message):
        call()


def test_an_unknown_code_path_is_refused(monkeypatch):
    monkeypatch.setenv(codec.SIMD_VARIABLE, "mmx")
    with pytest.raises(UsageError, match=r"GGUFSMITH_SIMD.*portable"):
        codec.pack(ROWS, "q8_0")


def test_types_without_kernels_are_still_read():
    blocks = packing.ggml_pack(packing.lifelike(2, 256), "nvfp4")
    np.testing.assert_array_equal(codec.unpack(blocks, "nvfp4"), packing.ggml_unpack(blocks, "nvfp4"))
    assert codec.unpack(np.array([[-3, 70000]], "<i4").view(np.uint8), "i32").tolist() == [[-3, 70000]]
    with pytest.raises(UnsupportedError, match="can decode q8_k"):
        codec.unpack(np.zeros((1, 292), np.uint8), "q8_k")
