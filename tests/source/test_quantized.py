"""Quantized checkpoints give the file that their decoded weights give."""

import pickle
from functools import cache

import gguf
import numpy as np
import pytest
import torch

import ggufsmith
from ggufsmith.base.bounded_cache import Allowance
from ggufsmith.base.scratch import Scratch
from ggufsmith.errors import SourceError, UnsupportedError, WeightError
from ggufsmith.source import elements, raw
from support import tiny
from support.folders import (
    assert_refused,
    banded,
    change_json,
    change_weights,
    copied,
    gguf_bytes,
    set_weights,
    shard,
    values_of,
    weights_of,
)
from support.opening import open_checkpoint
from support.quantizers import (
    awq,
    bitsandbytes_4bit,
    bitsandbytes_int8,
    compressed,
    fp8,
    gptq,
    quantized_copies,
)

pytestmark = pytest.mark.filterwarnings("ignore:To copy construct")

QUERY = "model.layers.0.self_attn.q_proj"
FP8 = {"quant_method": "fp8"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False}
BNB = {"quant_method": "bitsandbytes"}
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
FLOAT8 = {"num_bits": 8, "type": "float"}
MX = {"type": "float", "strategy": "group", "group_size": 32, "scale_dtype": "uint8"}

FORMS = {
    "fp8 blocks": (fp8((128, 128), "weight_scale_inv"), FP8 | {"weight_block_size": [128, 128]}),
    "fp8 small blocks": (fp8((24, 40), "weight_scale_inv"), FP8 | {"weight_block_size": [24, 40]}),
    "fp8 with no config": (fp8((128, 128), "weight_scale_inv"), None),
    "fp8 tensor": (fp8((None, None), shape_scale=torch.squeeze, input_scale=torch.tensor(3.0)), FP8),
    "fp8 channel": (fp8((1, None), input_scale_ub=torch.ones(1)), {"quant_method": "fbgemm_fp8"}),
    "fp8 flat channel": (fp8((1, None), shape_scale=torch.flatten), {"quant_method": "modelopt"}),
    "fp8 e5m2": (fp8((1, None), dtype=torch.float8_e5m2), FP8),
    "gptq": (gptq(), GPTQ),
    "gptq symmetric": (gptq(group=64, symmetric=True), GPTQ | {"sym": True, "group_size": 64}),
    "gptq act-order": (gptq(symmetric=True, reordered=True), GPTQ | {"sym": True, "desc_act": True}),
    "gptq v2": (gptq(v2=True), GPTQ | {"checkpoint_format": "gptq_v2"}),
    "gptq 2 bits": (gptq(2), GPTQ | {"bits": 2}),
    "gptq 3 bits": (gptq(3), GPTQ | {"bits": 3}),
    "gptq 8 bits by row": (gptq(8, -1), GPTQ | {"bits": 8, "group_size": -1}),
    "gptq with empty biases": (gptq(bias=lambda weight: torch.zeros(len(weight))), GPTQ),
    "awq": (awq(), {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}),
    "nf4": (bitsandbytes_4bit("nf4"), BNB),
    "nf4 nested": (bitsandbytes_4bit("nf4", compress_statistics=True), {"load_in_4bit": True}),
    "nf4 for FSDP": (bitsandbytes_4bit("nf4", quant_storage=torch.bfloat16), BNB),
    "fp4": (bitsandbytes_4bit("fp4", blocksize=256), BNB),
    "int8": (bitsandbytes_int8, BNB),
    "compressed int4": compressed("pack-quantized", **INT4),
    "compressed int4 with zeros": compressed("pack-quantized", **INT4, symmetric=False),
    "compressed int3 with zeros": compressed("pack-quantized", **INT4 | {"num_bits": 3}, symmetric=False),
    "compressed packed int8": compressed("pack-quantized", num_bits=8, type="int", strategy="channel"),
    "compressed int8": compressed(
        "int-quantized", num_bits=8, type="int", strategy="channel", symmetric=False
    ),
    "compressed fp8": compressed("float-quantized", **FLOAT8, strategy="tensor"),
    "compressed fp8 blocks": compressed(
        "float-quantized", **FLOAT8, strategy="block", block_structure=[32, 64]
    ),
    "compressed mxfp8": compressed("mxfp8-quantized", num_bits=8, **MX),
    "compressed mxfp4": compressed("mxfp4-pack-quantized", num_bits=4, **MX),
    "compressed nvfp4": compressed(
        "nvfp4-pack-quantized",
        num_bits=4,
        type="float",
        strategy="tensor_group",
        group_size=16,
        scale_dtype="float8_e4m3fn",
    ),
}
# Where the library multiplies in another order, or rounds its result to bf16.
TOLERANCES = {"int8": 3e-7, "fp4": 3e-7, "compressed nvfp4": 2**-8}


@cache
def shared_copies(form, family):
    original = tiny.checkpoint(family, num_hidden_layers=1)
    return quantized_copies(original, original.parent / form, *FORMS[form])


def copies(form, tmp_path, family="llama"):
    stored, decoded = shared_copies(form, family)
    return copied(stored, tmp_path / "stored"), decoded


@pytest.mark.parametrize("form", FORMS)
def test_decodes_as_its_library_does(form, tmp_path):
    stored, decoded = copies(form, tmp_path)
    tensors = pickle.loads(pickle.dumps(open_checkpoint(stored).tensors))
    expected = weights_of(decoded)
    assert tensors.keys() == expected.keys()
    for name, tensor in tensors.items():
        np.testing.assert_allclose(banded(tensor), expected[name], TOLERANCES.get(form, 0), err_msg=name)
    if form not in TOLERANCES:
        # MXFP4 blocks are kept at any type but f32.
        outtype = "f32" if "mxfp4" in form else "q8_0"
        assert gguf_bytes(stored, outtype) == gguf_bytes(decoded, outtype)


@pytest.mark.parametrize(("form", "family"), [("fp8 blocks", "minimax_m2"), ("awq", "qwen3_moe")])
def test_experts_with_their_scales_in_other_shards(form, family, tmp_path):
    stored, decoded = copies(form, tmp_path, family)
    shard(stored)
    assert gguf_bytes(stored) == gguf_bytes(decoded)


def test_fused_fp8_experts_have_partial_blocks_in_each_expert(tmp_path):
    original = tiny.checkpoint("qwen3_moe", layout="fused")
    stored, decoded = copied(original, tmp_path / "stored"), copied(original, tmp_path / "decoded")
    name = "model.layers.0.mlp.experts.gate_up_proj"
    parts, matrices = zip(*map(fp8((80, 48)), weights_of(original)[name]), strict=True)
    codes, scales = (torch.stack([part[key] for part in parts]) for key in ("weight", "weight_scale"))
    change_weights(stored, {name: codes, f"{name}_scale_inv": scales})
    change_json(stored / "config.json", quantization_config=FP8 | {"weight_block_size": [80, 48]})
    change_weights(decoded, {name: torch.stack(matrices)})
    assert np.array_equal(values_of(stored)[name], torch.stack(matrices))
    assert gguf_bytes(stored) == gguf_bytes(decoded)


@pytest.mark.parametrize("name", [name for name in elements.TORCH_NAMES if name.startswith("float8")])
@pytest.mark.parametrize("count", [255, 256])
def test_every_8_bit_float(name, count):
    codes = np.arange(256 - count, 256, dtype=np.uint8)[None]
    ours = elements.to_floats(codes, elements.TORCH_NAMES[name], Scratch())
    np.testing.assert_array_equal(ours, torch.from_numpy(codes).view(getattr(torch, name)).float())


def gguf_values(path, name):
    (tensor,) = (tensor for tensor in gguf.GGUFReader(path).tensors if tensor.name == name)
    return tensor.tensor_type.name, gguf.dequantize(tensor.data, tensor.tensor_type)


@pytest.mark.parametrize(
    ("form", "rounding"), [("gptq symmetric", 0), ("compressed int4", 2**-11), ("compressed mxfp4", 0)]
)
def test_integers_that_fit_the_block_are_kept(form, rounding, tmp_path):
    stored, decoded = copies(form, tmp_path)
    target = "mxfp4" if "mxfp4" in form else "q4_0"
    ggufsmith.convert(stored, tmp_path / "kept.gguf", "q4_0", tensor_types={"attn_q|ffn_up": target})
    ggufsmith.convert(decoded, tmp_path / "exact.gguf", "f32")
    for name in ("blk.0.attn_q.weight", "blk.0.ffn_up.weight"):
        kind, kept = gguf_values(tmp_path / "kept.gguf", name)
        assert kind == target.upper()
        np.testing.assert_allclose(kept, gguf_values(tmp_path / "exact.gguf", name)[1], rounding)


@pytest.mark.parametrize(("dtype", "rounding"), [(torch.float32, 0), (torch.bfloat16, 2**-7)], ids=str)
def test_float_weights_on_the_grid_keep_their_integers(dtype, rounding, tmp_path):
    folder = copied(copies("gptq symmetric", tmp_path)[1], tmp_path)
    set_weights(folder, {name: weight.to(dtype) for name, weight in weights_of(folder).items()})
    assert "integers already" in str(ggufsmith.convert(folder, tmp_path / "kept.gguf", "q4_0").notes)
    ggufsmith.convert(folder, tmp_path / "exact.gguf", "f32")
    for name in ("blk.0.attn_q.weight", "blk.0.ffn_up.weight"):
        kind, kept = gguf_values(tmp_path / "kept.gguf", name)
        assert kind == "Q4_0"
        np.testing.assert_allclose(kept, gguf_values(tmp_path / "exact.gguf", name)[1], rounding)


def test_a_gptq_model_in_memory_is_refused(tmp_path):
    stored, _ = copies("gptq", tmp_path)
    assert_refused(weights_of(stored), tmp_path, UnsupportedError, "folder", config=stored, tokenizer=stored)


def test_a_config_that_wrongly_claims_symmetry_does_no_harm(tmp_path):
    stored, decoded = copies("gptq", tmp_path)
    change_json(stored / "config.json", quantization_config=GPTQ | {"sym": True})
    tensor = open_checkpoint(stored).tensors[f"{QUERY}.weight"]
    expected = gguf.quantize(weights_of(decoded)[f"{QUERY}.weight"].numpy(), gguf.GGMLQuantizationType.Q4_0)
    assert np.array_equal(tensor.read_blocks(0, tensor.shape[0], Scratch()), expected)


def test_gpt_oss_keeps_its_blocks(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    original = tiny.checkpoint("gpt_oss")
    stored, decoded = copied(original, tmp_path / "stored"), copied(original, tmp_path / "decoded")
    random = torch.Generator().manual_seed(0)
    for name, weight in weights_of(original).items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            shape = (weight.shape[0], weight.shape[2], weight.shape[1] // 32)
            blocks = torch.randint(256, (*shape, 16), generator=random, dtype=torch.uint8)
            scales = torch.randint(115, 125, shape, generator=random, dtype=torch.uint8)
            change_weights(stored, {name: None, f"{name}_blocks": blocks, f"{name}_scales": scales})
            change_weights(decoded, {name: convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)})
    change_json(stored / "config.json", quantization_config={"quant_method": "mxfp4"})
    assert gguf_bytes(stored) == gguf_bytes(decoded)
    ggufsmith.convert(stored, tmp_path / "kept.gguf", "bf16")
    ggufsmith.convert(decoded, tmp_path / "exact.gguf", "f32")
    for name in ("blk.0.ffn_up_exps.weight", "blk.1.ffn_down_exps.weight"):
        kind, kept = gguf_values(tmp_path / "kept.gguf", name)
        assert kind == "MXFP4"
        assert np.array_equal(kept, gguf_values(tmp_path / "exact.gguf", name)[1])


def tensor(suffix, change):
    name = f"{QUERY}.{suffix}"
    return lambda folder, settings: change_weights(folder, {name: change(weights_of(folder)[name])})


def setting(**changes):
    return lambda folder, settings: change_json(
        folder / "config.json", quantization_config=settings | changes
    )


def lost(suffix):
    return tensor(suffix, lambda _: None)


ROTATED = {"config_groups": {"u": {"type": "hadamard", "apply": [{"location": "input"}]}}}


@pytest.mark.parametrize(
    ("form", "change", "error", "words"),
    [
        ("fp8 blocks", lost("weight_scale_inv"), SourceError, f"{QUERY}.weight_scale_inv"),
        ("fp8 small blocks", setting(weight_block_size=[32, 32]), SourceError, "blocks of 32 x 32"),
        ("fp8 blocks", setting(weight_block_size=[0, "a"]), SourceError, "weight_block_size"),
        ("fp8 blocks", tensor("weight_scale_inv", lambda scale: scale / 0), WeightError, QUERY),
        ("gptq", lost("scales"), SourceError, f"{QUERY}.scales is missing"),
        ("gptq", setting(bits=8), SourceError, "8 bits"),
        ("gptq", setting(group_size=64), SourceError, "group_size 64"),
        ("gptq", setting(checkpoint_format="marlin"), UnsupportedError, "marlin"),
        ("gptq act-order", lost("g_idx"), SourceError, f"{QUERY}.g_idx is missing"),
        ("gptq act-order", tensor("g_idx", lambda groups: groups + 1), SourceError, f"{QUERY}.g_idx"),
        ("awq", setting(version="gemv"), UnsupportedError, "gemv"),
        ("awq", tensor("qzeros", lambda zeros: zeros[1:]), SourceError, f"{QUERY}.qzeros has the shape"),
        ("nf4", lost("weight.absmax"), SourceError, "absmax is missing"),
        ("nf4", tensor("weight", lambda codes: codes[1:]), SourceError, "4-bit codes"),
        ("nf4", lost("weight.quant_state.bitsandbytes__nf4"), SourceError, f"{QUERY}.weight holds integers"),
        ("int8", tensor("weight_format", lambda layout: layout + 2), UnsupportedError, "weight_format"),
        ("compressed int4", tensor("weight_shape", lambda shape: shape * 2), SourceError, "weight_packed"),
        ("compressed int4 with zeros", lost("weight_zero_point"), SourceError, "zero_point is missing"),
        ("compressed int4", setting(format="marlin-24"), UnsupportedError, "marlin-24"),
        ("compressed int4", setting(transform_config=ROTATED), UnsupportedError, "rotates activations"),
    ],
)
def test_is_refused(form, change, error, words, tmp_path):
    stored, _ = copies(form, tmp_path)
    change(stored, FORMS[form][1])
    assert_refused(stored, tmp_path, error, words)


def test_a_weight_larger_than_the_allowance_is_still_read_once(tmp_path, monkeypatch):
    stored, _ = copies("gptq act-order", tmp_path)
    weight = open_checkpoint(stored).tensors[f"{QUERY}.weight"]
    reads, read_all = [], raw.read_all
    monkeypatch.setattr(raw, "_WHOLE_TENSORS", Allowance(10_000))
    monkeypatch.setattr(raw, "read_all", lambda part: reads.append(part.shape) or read_all(part))
    banded(weight)
    assert reads.count((128 // 8, 256)) == 1
