"""The encoders that search have no reference bytes. They answer to ggml's decoders and to ggml's error."""

import numpy as np
import pytest

from ggufsmith.quant import codec, formats
from support import packing

SEARCHED = [type for type in formats.KERNEL_TYPES if type != "q8_0"]
WITH_LEVELS = [type for type in SEARCHED if type not in formats.CODEBOOK_TYPES]


def importances(cols):
    random = np.random.default_rng(1)
    yield None
    yield packing.lifelike_importance(cols)
    yield np.zeros(cols, np.float32)
    yield (random.random(cols) < 0.03).astype(np.float32)
    yield (10.0 ** random.uniform(-44, 38, cols)).astype(np.float32)


def squared_error(blocks, type, values, importance=None):
    errors = np.square(packing.gguf_unpack(blocks, type) - values, dtype=np.float64)
    return errors.sum() if importance is None else (errors * importance).sum()


def outliers(seed):
    # q4_1 and q5_1 keep one end of a block's range in f16, so no block here has an outlier of each sign.
    return packing.awkward(seed, largest=1e5)


@pytest.mark.parametrize("path", packing.PATHS)
@pytest.mark.parametrize("type", SEARCHED)
def test_awkward_blocks_are_finite_and_alike_on_every_path(type, path):
    values = np.concatenate([packing.lifelike(16, 256), outliers(0), outliers(1)])
    for importance in importances(256):
        ours = packing.on_path(path, values, type, importance)
        np.testing.assert_array_equal(ours.blocks, codec.pack(values, type, importance))
        assert np.isfinite(ours.decoded).all()
        assert packing.same_bits(ours.decoded, packing.gguf_unpack(ours.blocks, type))
        assert not ours.decoded[~values.any(axis=1)].any()


@pytest.mark.parametrize("type", WITH_LEVELS)
def test_no_awkward_row_is_far_worse_than_ggmls(type):
    values = np.concatenate([outliers(seed) for seed in range(4)])
    ours, theirs = (
        np.square(packing.gguf_unpack(blocks, type) - values, dtype=np.float64).sum(axis=1)
        for blocks in (codec.pack(values, type), packing.ggml_pack(values, type))
    )
    # These rows sit on or near a grid, where an error below q8_0's usual one is a matter of luck.
    luck = np.square(values, dtype=np.float64).sum(axis=1) * 2.0**-15 + 1e-12
    # On a single row either search may find the better scale. One bit less would make the error fourfold.
    bound = 1.5 * theirs + luck
    assert not (ours > bound).any()
    # A fault: scales that are one step short.
    short = codec.unpack(codec.pack(values, type), type) * (1 - 1 / formats.FORMATS[type].levels.steps)
    assert (np.square(short - values, dtype=np.float64).sum(axis=1) > bound).any()


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("type", SEARCHED)
def test_error_is_no_higher_than_ggmls(type, weighted):
    values = packing.stored_as(packing.lifelike(64, 1024), "bf16")[1]
    importance = packing.lifelike_importance(1024) if weighted else None
    ours = squared_error(codec.pack(values, type, importance), type, values, importance)
    assert ours <= squared_error(packing.ggml_pack(values, type, importance), type, values, importance)


@pytest.mark.parametrize("type", SEARCHED)
def test_importance_lowers_the_weighted_error_whatever_its_unit(type):
    values, importance = packing.lifelike(16, 512), packing.lifelike_importance(512)
    blocks = codec.pack(values, type, importance)
    plain = squared_error(codec.pack(values, type), type, values, importance)
    assert squared_error(blocks, type, values, importance) < plain
    for unit in (2.0**-60, 2.0**60):
        np.testing.assert_array_equal(codec.pack(values, type, importance * unit), blocks)


@pytest.mark.kernels
@pytest.mark.parametrize("type", WITH_LEVELS)
def test_a_few_important_columns_do_not_wreck_the_others(type):
    random = np.random.default_rng(0)
    values = packing.lifelike(128, 4096)
    importance = random.lognormal(0, 1, 4096).astype(np.float32)
    importance[random.choice(4096, 40)] *= 1e9
    decoded = codec.unpack(codec.pack(values, type, importance), type)
    error, energy = (np.square(a).reshape(-1, 256).sum(axis=1) for a in (decoded - values, values))
    # A super-block's most important column lies in one or two of its sub-blocks, and the rest must survive.
    assert (error < 0.5 * energy).all()
    # A fault: each super-block's unit is fitted to its most important column alone.
    blocks, wanted = decoded.reshape(128, -1, 256), values.reshape(128, -1, 256)
    top = importance.reshape(1, -1, 256).argmax(axis=2, keepdims=True)
    stored, exact = (np.take_along_axis(each, top, axis=2) for each in (blocks, wanted))
    refitted = blocks * exact / np.where(stored == 0, np.inf, stored)
    assert (np.square(refitted - wanted).sum(axis=2).ravel() > 0.5 * energy).any()


@pytest.mark.parametrize("type", ["q2_k", "q3_k", "q4_k", "iq4_xs", "iq4_nl"])
def test_weights_shrink_less_than_under_least_squares(type):
    values = packing.lifelike(64, 1024)
    decoded = codec.unpack(codec.pack(values, type), type).astype(np.float64)

    def shrinkage(stored):
        return abs(((stored - values) * values).sum()) / np.square(stored - values).sum()

    # It is 0 for weights that keep their size, and 1 under least squares, which is the fault.
    assert shrinkage(decoded) < 0.5
    assert shrinkage(decoded * (decoded * values).sum() / np.square(decoded).sum()) > 0.5


@pytest.mark.kernels
@pytest.mark.parametrize("type", ["q4_1", "q5_0", "q5_1", "iq4_nl", "mxfp4"])
def test_decoded_blocks_of_full_range_pack_again_without_loss(type):
    blocks = packing.ggml_pack(packing.lifelike(8, 256), "q4_0" if type == "iq4_nl" else type)
    values = codec.unpack(blocks, type)
    np.testing.assert_array_equal(codec.unpack(codec.pack(values, type), type), values)


@pytest.mark.parametrize("path", packing.PATHS)
def test_mxfp4_spans_all_of_f32(path):
    values = np.float32(2) ** np.arange(-126, 128, dtype=np.float32)[:, None] * np.linspace(
        -1, 1.999, 32, dtype="f4"
    )
    decoded = packing.on_path(path, values, "mxfp4").decoded
    # At worst, a magnitude just under 8 is clipped to 6.
    bound = 0.25 * values.max(axis=1)
    assert (np.abs(decoded - values).max(axis=1) <= bound).all()
    # A fault: the exponent is one too low.
    assert (np.abs(decoded / 2 - values).max(axis=1) > bound).all()


@pytest.mark.kernels
@pytest.mark.parametrize("path", codec.SIMD_PATHS)
@pytest.mark.parametrize("type", formats.KERNEL_TYPES)
def test_any_bytes_decode_as_in_ggml_and_gguf(type, path, monkeypatch):
    monkeypatch.setenv(codec.SIMD_VARIABLE, path)
    blocks = np.random.default_rng(0).integers(0, 256, (64, formats.row_bytes(type, 512)), np.uint8)
    ours = codec.unpack(blocks, type)
    np.testing.assert_array_equal(ours, packing.ggml_unpack(blocks, type))
    np.testing.assert_array_equal(ours, packing.gguf_unpack(blocks, type))
