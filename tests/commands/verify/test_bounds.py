"""The bounds on single blocks, on weights that suit a type well and badly."""

import gguf
import numpy as np
import pytest

from ggufsmith.commands.verify.blocks import compare_blocks
from ggufsmith.commands.verify.bounds import Rounding
from ggufsmith.quant import codec, formats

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
