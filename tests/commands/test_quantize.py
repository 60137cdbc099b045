"""ggufsmith.quantize and ggufsmith.dequantize."""

import ml_dtypes
import numpy as np
import pytest

import ggufsmith
from ggufsmith.quant import codec
from support import packing


@pytest.mark.kernels
@pytest.mark.parametrize("threads", [1, 2, 5, None])
@pytest.mark.parametrize("shape", [(3, 700, 352), (600_000,)])
@pytest.mark.parametrize("type", ["q8_0", "q4_0"])
def test_any_thread_count_gives_ggufs_bytes(type, shape, threads):
    values = np.resize(packing.awkward(0), shape)
    blocks = ggufsmith.quantize(values, type, threads=threads)
    np.testing.assert_array_equal(blocks, packing.gguf_pack(values, type))
    assert packing.same_bits(
        ggufsmith.dequantize(blocks, type, threads=threads), packing.gguf_unpack(blocks, type)
    )


def test_importance_follows_the_columns_of_a_long_row():
    values, importance = packing.lifelike(1, 256 * 1100), packing.lifelike_importance(256 * 1100)
    blocks = ggufsmith.quantize(values, "Q4_K", importance=importance.tolist(), threads=2)
    np.testing.assert_array_equal(blocks, codec.pack(values, "q4_k", importance))
    assert packing.same_bits(ggufsmith.dequantize(blocks.tobytes(), "Q4_K"), codec.unpack(blocks[0], "q4_k"))


@pytest.mark.parametrize(
    "dtype", [np.float16, np.float64, ">f4", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn]
)
def test_numpy_floats_of_every_kind(dtype):
    values = (packing.lifelike(64, 96) * 50).astype(dtype).T
    expected = packing.gguf_pack(values.astype(np.float32), "q8_0")
    np.testing.assert_array_equal(ggufsmith.quantize(values, "q8_0"), expected)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "float64", "float8_e4m3fn"])
def test_torch_tensors(dtype):
    import torch

    weight = torch.nn.Parameter(torch.from_numpy(packing.lifelike(64, 96) * 50).to(getattr(torch, dtype))).T
    importance = torch.from_numpy(packing.lifelike_importance(64)).bfloat16()
    blocks = ggufsmith.quantize(weight, "q4_0", importance=importance)
    expected = codec.pack(weight.detach().float().numpy(), "q4_0", importance.float().numpy())
    np.testing.assert_array_equal(blocks, expected)
    np.testing.assert_array_equal(
        ggufsmith.dequantize(torch.from_numpy(blocks), "q4_0"), codec.unpack(blocks, "q4_0")
    )
    with pytest.raises(ggufsmith.UsageError, match="cannot read"):
        ggufsmith.quantize(weight.to("meta"), "q4_0")


@pytest.mark.parametrize(("bad", "message"), [(np.nan, "a NaN"), (np.inf, "an infinity"), (1e9, "overflows")])
def test_a_bad_weight_in_the_last_piece_is_a_weight_error(bad, message):
    values = np.zeros((2000, 512), np.float32)
    values[-1, -1] = bad
    with pytest.raises(ggufsmith.WeightError, match=message):
        ggufsmith.quantize(values, "q8_0", threads=2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ggufsmith.quantize(np.zeros(32), "q4_k_m"), "not a ggml type"),
        (lambda: ggufsmith.quantize(np.zeros(32), 8), "must be a name"),
        (lambda: ggufsmith.quantize(np.zeros(256), "q8_k"), "cannot write"),
        (lambda: ggufsmith.quantize(np.zeros(33), "q8_0"), "do not divide"),
        (lambda: ggufsmith.quantize(np.zeros(32, np.uint16), "q8_0"), "not floats"),
        (lambda: ggufsmith.quantize(1.0, "f16"), "no rows"),
        (lambda: ggufsmith.quantize([[1.0], []], "f16"), "cannot read"),
        (lambda: ggufsmith.quantize(np.zeros(32), "q4_0", importance=[1]), "importance has shape"),
        (lambda: ggufsmith.quantize(np.zeros(32), "q4_0", threads=0), "threads"),
        (lambda: ggufsmith.dequantize(np.zeros(34), "q8_0"), "must be uint8"),
        (lambda: ggufsmith.dequantize(bytes(35), "q8_0"), "do not divide"),
    ],
)
def test_misuse_is_a_usage_error(call, message):
    with pytest.raises(ggufsmith.UsageError, match=message):
        call()


def test_importance_may_lie_at_any_address():
    values = np.random.default_rng(0).normal(size=(2, 256)).astype(np.float32)
    importance = np.linspace(1, 9, 256, dtype=np.float32)
    unaligned = np.frombuffer(b"\0" + importance.tobytes(), np.float32, offset=1)
    first, second = (
        ggufsmith.quantize(values, "iq2_xxs", importance=each) for each in (importance, unaligned)
    )
    np.testing.assert_array_equal(first, second)
