"""The bounds on single blocks, on weights that suit a type well and badly."""

import gguf
import numpy as np
import pytest

from ggufsmith.commands.verify.blocks import compare_blocks
from ggufsmith.commands.verify.bounds import Rounding
from ggufsmith.quant import codec, formats
from support import packing

TYPES = [name for name in formats.ENCODABLE if formats.FORMATS[name].levels]
SHAPE = (32, 512)
KINDS = {
    "normal": lambda random: random.normal(0, 0.02, SHAPE),
    "heavy tails": lambda random: random.standard_t(2, SHAPE) * 0.02,
    "outliers": lambda random: random.normal(0, 0.02, SHAPE) + 300 * (random.random(SHAPE) < 0.003),
    "binary": lambda random: random.choice([-0.5, 0.5], SHAPE),
    "positive": lambda random: random.uniform(1, 2, SHAPE),
    "sparse": lambda random: random.normal(size=SHAPE) * (random.random(SHAPE) < 0.02),
    "fading rows": lambda random: random.normal(size=SHAPE) * np.logspace(-2, -12, SHAPE[0])[:, None],
    "vanishing": lambda random: random.normal(0, 1e-30, SHAPE),
    "constant": lambda random: np.full(SHAPE, -0.37),
}


def weights(kind):
    return KINDS[kind](np.random.default_rng(0)).astype(np.float32)


@pytest.mark.parametrize("kind", KINDS)
def test_no_honest_block_fails(kind):
    source = weights(kind)
    importance = np.random.default_rng(1).lognormal(0, 3, SHAPE[1]).astype(np.float32)
    packings = [(type, codec.pack(source, type), Rounding.NEAREST) for type in (*TYPES, *formats.FLOAT_TYPES)]
    packings += [(type, codec.pack(source, type, importance), Rounding.IMPORTANCE) for type in TYPES]
    with np.errstate(all="ignore"):
        for type in ("q4_1", "q5_0", "q5_1", "mxfp4"):
            packings.append(
                (type, gguf.quantize(source, gguf.GGMLQuantizationType[type.upper()]), Rounding.NEAREST)
            )
        failing = [
            (type, how)
            for type, blocks, how in packings
            if compare_blocks(blocks, type, source, how).bad_blocks
        ]
    assert failing == []


def bad_blocks(blocks, source):
    """With an importance matrix, and without."""
    roundings = (Rounding.IMPORTANCE, Rounding.NEAREST)
    return [compare_blocks(blocks, "iq2_xxs", source, each).bad_blocks for each in roundings]


def test_ggml_may_turn_a_groups_signs_for_a_tiny_important_weight():
    source, importance = weights("normal"), np.ones(SHAPE[1], np.float32)
    source[:, 300], importance[300] = -1e-6, 1e7
    blocks = packing.ggml_pack(source, "iq2_xxs", importance)
    turned = np.count_nonzero(
        (packing.ggml_unpack(blocks, "iq2_xxs") * source < 0)[:, 288:320].sum(axis=1) > 24
    )
    assert turned and bad_blocks(blocks, source) == [0, turned]


def test_a_group_may_be_as_large_as_its_important_outlier_and_no_larger():
    """llama-quantize does this to a few groups of Granite."""
    source = weights("normal")
    source[3, 5] = 0.1
    for size, expected in [(0.1, [0, 1]), (0.2, [1, 1])]:
        stretched = source.copy()
        stretched[3, :32] = np.sign(source[3, :32]) * size
        assert bad_blocks(codec.pack(stretched, "iq2_xxs"), source) == expected


def test_ggml_may_leave_the_signs_out_of_a_vanishing_group():
    source = weights("normal")
    source[:, 32:64] *= 1e-18
    assert bad_blocks(packing.ggml_pack(source, "iq2_xxs"), source) == [0, 0]


@pytest.mark.parametrize("rounding", [Rounding.NEAREST, Rounding.IMPORTANCE])
@pytest.mark.parametrize("type", TYPES)
def test_every_zeroed_random_or_misplaced_block_fails(type, rounding):
    source = weights("normal")
    blocks = codec.pack(source, type)
    noise = np.random.default_rng(2).integers(0, 256, blocks.shape, np.uint8)
    for wrong in (np.zeros_like(blocks), noise, np.roll(blocks, 1, axis=0)):
        with np.errstate(all="ignore"):
            tally = compare_blocks(wrong, type, source, rounding)
        assert tally.bad_blocks == source.size // formats.FORMATS[type].block
