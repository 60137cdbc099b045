"""What is particular to the codebook types. They are also in the tests that all searched types share."""

import gguf
import numpy as np
import pytest

from ggufsmith.quant import _codebooks, codec
from ggufsmith.quant.formats import CODEBOOK_TYPES, FORMATS, row_bytes
from support import packing

TYPES = list(CODEBOOK_TYPES)


def usual_error(type):
    """On Gaussian weights, as a share of their energy. q4_0's is 0.0074."""
    return 0.0074 * FORMATS[type].gaussian_error


def shares_lost(decoded, values):
    error, energy = (
        np.square(a, dtype=np.float64).reshape(-1, 256).sum(axis=1) for a in (decoded - values, values)
    )
    return error / energy


@pytest.mark.parametrize("type", TYPES)
def test_the_record_states_the_error(type):
    values = np.random.default_rng(0).standard_normal((32, 1024), np.float32)
    lost = shares_lost(packing.gguf_unpack(codec.pack(values, type), type), values)
    assert lost.mean() == pytest.approx(usual_error(type), rel=0.04)


@pytest.mark.parametrize("type", TYPES)
def test_the_codewords_are_nearly_the_best_of_all_for_their_scales(type):
    values, importance = packing.lifelike(2, 512), packing.lifelike_importance(512)
    decoded = packing.gguf_unpack(codec.pack(values, type, importance), type).astype(np.float64)
    codewords = getattr(gguf.quants, gguf.GGMLQuantizationType[type.upper()].name).grid[0, 0]
    size = codewords.shape[1]
    wanted, chosen, weights = (a.reshape(-1, 1, size) for a in (values, decoded, np.tile(importance, 2)))
    # The scale and signs, or shift, of each chosen codeword are kept, and every other is tried in its place.
    if type.startswith("iq1"):
        options = np.concatenate([codewords + 0.125, codewords - 0.125])
        signs = np.ones_like(chosen)
    else:
        options, signs = codewords, np.sign(chosen)
    scales = ((chosen * signs * options).sum(axis=2) / np.square(options).sum(axis=1))[..., None]
    found = np.square(scales * options * signs - chosen).sum(axis=2) < 1e-12 * np.square(chosen).sum(axis=2)
    found &= scales[..., 0] > 0
    # A codeword of equal levels is a multiple of others, which leaves its scale in doubt.
    sure = found.sum(axis=1) == 1
    assert sure.mean() > 0.8
    index = found.argmax(axis=1)
    errors = (weights * np.square(scales[np.arange(len(index)), index, None] * options * signs - wanted)).sum(
        axis=2
    )
    errors[index[:, None] // len(codewords) != np.arange(len(options)) // len(codewords)] = np.inf
    ours, ranked = (weights * np.square(chosen - wanted)).sum(axis=(1, 2))[sure].sum(), np.sort(errors[sure])
    bound = 1.05 * ranked[:, 0].sum()
    assert ours < bound
    # A fault: the second best is taken.
    assert ranked[:, 1].sum() > bound


@pytest.mark.kernels
@pytest.mark.parametrize("type", TYPES)
def test_a_few_important_columns_do_not_wreck_the_others(type):
    random = np.random.default_rng(0)
    values = packing.lifelike(16, 4096)
    importance = packing.lifelike_importance(4096)
    importance[random.choice(4096, 40)] *= 1e9
    lost = shares_lost(codec.unpack(codec.pack(values, type, importance), type), values)
    # Each such column takes one group of eight for itself, and a block has up to five of them.
    assert lost.max() < 0.4 + 1.5 * usual_error(type)


@pytest.mark.parametrize("type", TYPES)
def test_awkward_rows_are_no_worse_than_ggmls(type):
    values = packing.awkward(0, largest=1e5)
    values = values[np.abs(values).max(axis=1) > 1e-4]
    ours, theirs = (
        shares_lost(packing.gguf_unpack(blocks, type), values)
        for blocks in (codec.pack(values, type), packing.ggml_pack(values, type))
    )
    assert ours.mean() < theirs.mean()
    assert (ours < 1.5 * theirs + usual_error(type)).all()


@pytest.mark.kernels
def test_the_kernels_stay_inside_their_buffers():
    type, path = "iq2_xs", codec.simd_path()
    tables = np.frombuffer(codec.codebook_tables(type), np.uint8)
    floats, blocks = np.zeros((2, 256), np.float32), np.zeros((2, row_bytes(type, 256)), np.uint8)
    fields = [np.zeros(2, np.float16), *(np.zeros(2 * count, np.int32) for count in (16, 32, 32))]
    group = [np.zeros(count, np.float32) for count in (128, 256, 256, 8, 128, 32, 8, 8)]
    for kernel, named, arrays in (
        (_codebooks.encode, [path], [tables, floats, floats[0], blocks]),
        (_codebooks.decode, [path], [tables, blocks, floats]),
        (_codebooks.round_group, [path], [tables, *group]),
        (_codebooks.lay_out, [], [tables, *fields, blocks]),
    ):
        assert kernel(*named, *arrays) == 0
        for index, array in enumerate(arrays):
            with pytest.raises(ValueError, match="disagree in size"):
                kernel(*named, *arrays[:index], array.ravel()[:-1].copy(), *arrays[index + 1 :])
