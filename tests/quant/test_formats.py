"""Each type's record, against ggml, gguf and what its encoder really does."""

import ctypes

import gguf
import numpy as np
import pytest

from ggufsmith.quant import _pack, codec, formats
from ggufsmith.quant.formats import FORMATS, GGML_IDS
from support import packing


def test_sizes_are_ggmls():
    for name, number in GGML_IDS.items():
        # Build 9222 ends at this number.
        library = packing.ggml(newer=number > 41)
        library.ggml_type_name.restype = ctypes.c_char_p
        assert library.ggml_type_name(number).decode().lower() == name
        assert library.ggml_blck_size(number) == FORMATS[name].block
        assert library.ggml_type_size(number) == FORMATS[name].block_bytes


def test_sizes_are_ggufs():
    for type, sizes in gguf.GGML_QUANT_SIZES.items():
        entry = FORMATS[type.name.lower()]
        assert entry.ggml_id == type.value
        # gguf still counts q8_1's two f16 numbers as f32.
        assert (entry.block, entry.block_bytes) == sizes or entry.name == "q8_1"


def test_planes_add_up_to_the_size_of_a_block():
    for entry in (entry for entry in FORMATS.values() if entry.planes):
        sizes = [formats.row_bytes(each.type, entry.block // each.columns_per_value) for each in entry.planes]
        assert sum(sizes) == entry.block_bytes


@pytest.mark.parametrize("type", formats.ENCODABLE)
def test_importance_changes_the_bytes_of_the_types_that_say_so(type):
    values = packing.lifelike(16, 512)
    weighted = codec.pack(values, type, packing.lifelike_importance(512))
    assert np.array_equal(weighted, codec.pack(values, type)) != FORMATS[type].uses_importance


def test_a_family_offers_only_types_that_a_size_target_can_price():
    for entry in (entry for entry in FORMATS.values() if entry.offered_in):
        assert entry.grid and np.isfinite(entry.gaussian_error)
        assert entry.family in entry.offered_in


@pytest.mark.kernels
def test_laying_out_stays_inside_its_buffers():
    scales, codes = np.zeros(2, codec.BLOCK_SCALES), np.zeros((2, 32), np.uint8)
    blocks = np.zeros((2, 18), np.uint8)
    for arrays in ((scales[:1], codes, blocks), (scales, codes[:1], blocks), (scales, codes, blocks[:1])):
        with pytest.raises(ValueError, match="disagree in size"):
            _pack.lay_out(*arrays, GGML_IDS["q4_0"])
    with pytest.raises(ValueError, match="not laid out from codes"):
        codec.lay_out(scales, codes, "mxfp4")
