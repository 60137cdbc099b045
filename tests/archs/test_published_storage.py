"""The quantized forms in which DeepSeek-V4 and MiMo-V2 are published, and V4's longest compression."""

import gguf
import numpy as np
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import ggufsmith
from support import llama, matching, tiny
from support.tiny_configs import KV_HEADS

BLOCK = 32
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [BLOCK, BLOCK]}


def in_fp8(matrix):
    """Codes, a random power of two for each block, and what the two stand for."""
    rows, columns = matrix.shape
    grid = (-(-rows // BLOCK), -(-columns // BLOCK))
    scales = 2.0 ** torch.randint(
        -9, -5, grid, generator=torch.Generator().manual_seed(int(matrix[0, 0].abs() * 1e6))
    )
    spread = scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)[:rows, :columns]
    codes = (matrix / spread).to(torch.float8_e4m3fn)
    return codes, scales, codes.float() * spread


def assert_decodes(source, stored, decoded, tmp_path):
    config = matching.config_of(source) | {"quantization_config": FP8}
    packed = matching.altered(source, tmp_path / "packed", weights=stored, config=config)
    plain = matching.altered(source, tmp_path / "plain", weights=decoded)
    matching.assert_same_tensors(
        matching.to_f32(packed, tmp_path), matching.to_f32(plain, tmp_path, "plain.gguf")
    )
    return packed


def test_deepseek_v4_in_fp8_with_mxfp4_experts(tmp_path):
    path = matching.to_f32(tiny.checkpoint("deepseek_v4"), tmp_path, "source.gguf")
    # A restored folder has DeepSeek's own names.
    source, random = ggufsmith.restore(path, tmp_path / "source").folder, torch.Generator().manual_seed(3)
    stored, decoded = matching.weights_of(source), matching.weights_of(source)
    assert {"embed.weight", "head.weight", "hc_head_fn", "layers.1.attn.indexer.compressor.ape"} < set(stored)
    stored["layers.0.ffn.gate.tid2eid"] = stored["layers.0.ffn.gate.tid2eid"].long()
    for name, matrix in decoded.items():
        scale = name.replace(".weight", ".scale")
        if ".experts." in name:
            shape = (1, len(matrix), matrix.shape[1] // 32)
            blocks = torch.randint(256, (*shape, 16), generator=random, dtype=torch.uint8)
            exponents = torch.randint(116, 121, shape, generator=random, dtype=torch.uint8)
            stored[name], stored[scale] = (
                blocks[0].flatten(1).view(torch.int8),
                exponents[0].view(torch.float8_e8m0fnu),
            )
            decoded[name] = convert_moe_packed_tensors(blocks, exponents, dtype=torch.float32)[0].T
        elif ".attn.w" in name or ".shared_experts." in name:
            stored[name], scales, decoded[name] = in_fp8(matrix)
            stored[scale] = scales.to(torch.float8_e8m0fnu)
    packed = assert_decodes(source, stored, decoded, tmp_path)

    result = ggufsmith.convert(packed, tmp_path / "q8_0.gguf", "q8_0")
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(result.path).tensors}
    assert (types["blk.1.ffn_up_exps.weight"], types["blk.0.ffn_gate_tid2eid.weight"]) == ("MXFP4", "I32")
    assert ggufsmith.verify(result.path, packed).ok
    assert llama.loads(result.path, newer=True)


def test_mimos_keys_and_values_share_their_blocks(tmp_path):
    source = tiny.checkpoint("mimo_v2_flash")
    stored, decoded = matching.weights_of(source), matching.weights_of(source)
    keys, values = (f"model.layers.0.self_attn.{letter}_proj.weight" for letter in "kv")
    heads = zip(stored[keys].chunk(KV_HEADS), stored[values].chunk(KV_HEADS), strict=True)
    codes, scales, exact = zip(*(in_fp8(torch.cat(head)) for head in heads), strict=True)
    # A head's 48 key rows end inside its second block.
    for name, rows, lines in (keys, np.s_[:48], np.s_[:2]), (values, np.s_[48:], np.s_[2:]):
        stored[name], decoded[name] = (torch.cat([head[rows] for head in whole]) for whole in (codes, exact))
        stored[f"{name}_scale_inv"] = torch.cat([head[lines] for head in scales])
    assert_decodes(source, stored, decoded, tmp_path)


def test_deepseek_v4_on_a_text_long_enough_to_compress_by_128(tmp_path):
    reference = tiny.model("deepseek_v4", compress_ratios=[128, 4])
    path = matching.to_f32(reference, tmp_path, tokenizer=tiny.tokenizer())
    ids, logits = llama.logits(path, llama.TEXT * 3, context=512, newer=True)
    assert len(ids) > 256
    assert llama.logit_errors(logits, tiny.reference_logits(reference, ids)).max() < 1e-9
