"""The same model saved in other ways gives the same file."""

import re

import gguf
import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

import ggufsmith
from support import matching, tiny
from support.mtp import with_mtp
from support.tiny_configs import EXPERTS, LAYERS

FIRST_FIVE = ("dbrx", "qwen3_moe", "minimax_m2", "granitemoe", "llama")


def assert_same_file(family, tmp_path, source=None, **changes):
    source = source or matching.altered(tiny.checkpoint(family), tmp_path / "other", **changes)
    result = ggufsmith.convert(source, tmp_path / "other.gguf", outtype="f32")
    matching.assert_same_tensors(tmp_path / "other.gguf", matching.to_f32(tiny.checkpoint(family), tmp_path))
    return result


@pytest.mark.parametrize("family", FIRST_FIVE)
def test_sharded(family, tmp_path):
    folder = tiny.save(tiny.model(family), tmp_path / "shards", max_shard_size="300KB")
    assert len(list(folder.glob("*.safetensors"))) > 3
    assert_same_file(family, tmp_path, folder)


@pytest.mark.parametrize("family", FIRST_FIVE)
def test_block_fp8(family, tmp_path):
    """Blocks of 80 leave partial ones at the edges."""
    source, size = tiny.checkpoint(family), 80
    stored, decoded = matching.weights_of(source), matching.weights_of(source)
    for name, weight in decoded.items():
        if weight.ndim == 2 and re.search(r"(proj|\.w\d|Wqkv)\.weight$", name):
            peaks = torch.nn.functional.max_pool2d(weight.abs()[None], size, ceil_mode=True)[0]
            scales = stored[f"{name}_scale_inv"] = peaks / 448
            spread = torch.kron(scales, torch.ones(size, size))[: weight.shape[0], : weight.shape[1]]
            stored[name] = (weight / spread).to(torch.float8_e4m3fn)
            decoded[name] = stored[name].float() * spread
    method = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [size, size]}
    config = {**matching.config_of(source), "quantization_config": method}
    fp8 = matching.altered(source, tmp_path / "fp8", weights=stored, config=config)
    reference = tiny.load(matching.altered(source, tmp_path / "decoded", weights=decoded))
    assert matching.worst_error(matching.to_f32(fp8, tmp_path), reference) < 1e-9


@pytest.mark.parametrize(
    ("family", "module", "names"),
    [
        ("qwen3_moe", "mlp", ("gate_proj", "up_proj", "down_proj")),
        ("minimax_m2", "block_sparse_moe", ("w1", "w3", "w2")),
    ],
)
def test_experts_stacked_by_mlx(family, module, names, tmp_path):
    weights = matching.weights_of(tiny.checkpoint(family))
    for layer in range(LAYERS):
        moe = f"model.layers.{layer}.{module}"
        for name, stacked in zip(names, ("gate_proj", "up_proj", "down_proj"), strict=True):
            experts = [weights.pop(f"{moe}.experts.{expert}.{name}.weight") for expert in range(EXPERTS)]
            weights[f"{moe}.switch_mlp.{stacked}.weight"] = torch.stack(experts)
    assert_same_file(family, tmp_path, weights=weights)


def test_dbrx_divided_by_mlx(tmp_path):
    weights = matching.weights_of(tiny.checkpoint("dbrx"))
    for name in [name for name in weights if ".experts.mlp." in name]:
        for expert, matrix in enumerate(weights.pop(name).chunk(EXPERTS)):
            weights[name.replace(".mlp.", f".{expert}.") + ".weight"] = (
                matrix.T if name.endswith("w2") else matrix
            )
    assert_same_file("dbrx", tmp_path, weights=weights)


@pytest.mark.parametrize("family", ["granitemoe", "gpt2"])
def test_base_model_without_its_prefix(family, tmp_path):
    folder = tiny.save(tiny.model(family).base_model, tmp_path / "base")
    assert not any(name.startswith(("model.", "transformer.")) for name in matching.weights_of(folder))
    assert_same_file(family, tmp_path, folder)


def test_rotary_buffers_are_dropped(tmp_path):
    buffers = {f"model.layers.{n}.self_attn.rotary_emb.inv_freq": torch.ones(16) for n in range(LAYERS)}
    assert_same_file("llama", tmp_path, weights=matching.weights_of(tiny.checkpoint("llama")) | buffers)


@pytest.mark.parametrize("keep_embedding", [True, False])
def test_tied_head_that_is_stored(keep_embedding, tmp_path):
    weights = matching.weights_of(tiny.checkpoint("granitemoe"))
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"]
    if not keep_embedding:
        del weights["model.embed_tokens.weight"]
    assert_same_file("granitemoe", tmp_path, weights=weights)


def with_other_head(family, tmp_path):
    weights = matching.weights_of(tiny.checkpoint(family))
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].flip(0)
    return matching.altered(tiny.checkpoint(family), tmp_path / "source", weights=weights)


def test_stored_head_that_differs_wins_over_a_tied_config(tmp_path):
    source = with_other_head("granite", tmp_path)
    assert matching.worst_error(matching.to_f32(source, tmp_path), tiny.load(source)) < 1e-9


def test_stored_head_that_differs_is_refused_where_the_engine_always_ties(tmp_path):
    with pytest.raises(ggufsmith.UnsupportedError, match="head that differs"):
        matching.to_f32(with_other_head("gemma2", tmp_path), tmp_path)


@pytest.mark.parametrize(
    ("family", "wrapper", "vision"),
    [
        ("gemma3_text", "gemma3", {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32}),
        ("qwen3_5_moe_text", "qwen3_5_moe", {"depth": 1, "num_heads": 2, "out_hidden_size": 32}),
    ],
)
@pytest.mark.parametrize("layout", ["published", "fused"])
def test_vision_tower_is_dropped_with_a_note(family, wrapper, vision, layout, tmp_path):
    text = tiny.model(family)
    vision = {"hidden_size": 32, "intermediate_size": 32, **vision}
    config = AutoConfig.for_model(wrapper, text_config=text.config.to_dict(), vision_config=vision)
    whole = AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    result = assert_same_file(family, tmp_path, tiny.save(whole, tmp_path / "whole", layout=layout))
    assert any("vision" in note for note in result.notes)


@pytest.mark.parametrize(
    "family",
    ["glm4_moe", "glm_moe_dsa", "glm5_next", "deepseek_v32", "hy_v3", "qwen3_5_text", "qwen3_5_moe_text"],
)
def test_mtp_layer_is_kept_unless_unwanted(family, tmp_path):
    source, added = with_mtp(family, tmp_path)
    path = matching.to_f32(source, tmp_path, "mtp.gguf")
    assert f"blk.{LAYERS}.nextn.eh_proj.weight" in matching.tensors_of(path)
    assert matching.worst_error(path, tiny.model(family), newer=matching.builds(family)[-1]) < 1e-9
    ggufsmith.restore(path, tmp_path / "restored")
    restored = matching.weights_of(tmp_path / "restored")
    torch.testing.assert_close({name: restored[name] for name in added}, added)

    without = matching.to_f32(source, tmp_path, "without.gguf", mtp=False)
    matching.assert_same_tensors(without, matching.to_f32(tiny.checkpoint(family), tmp_path))


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_next"])
def test_mtp_layer_that_the_engine_cannot_load_is_dropped(family, tmp_path):
    result = assert_same_file(family, tmp_path, with_mtp(family, tmp_path)[0])
    assert any("multi-token" in note for note in result.notes)


def test_gpt_oss_mxfp4_is_repacked_and_only_f32_decodes_it(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    source, random = tiny.checkpoint("gpt_oss"), torch.Generator().manual_seed(3)
    stored, decoded = matching.weights_of(source), matching.weights_of(source)
    for name in [name for name in stored if name.endswith("_proj")]:
        experts, columns, rows = stored.pop(name).shape
        shape, exponent = (experts, rows, columns // 32), 116 if "down" in name else 121
        blocks = stored[f"{name}_blocks"] = torch.randint(
            256, (*shape, 16), generator=random, dtype=torch.uint8
        )
        scales = stored[f"{name}_scales"] = exponent + torch.randint(
            3, shape, generator=random, dtype=torch.uint8
        )
        decoded[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    config = {**matching.config_of(source), "quantization_config": {"quant_method": "mxfp4"}}
    packed = matching.altered(source, tmp_path / "packed", weights=stored, config=config)
    path = matching.to_f32(packed, tmp_path)
    assert (
        matching.worst_error(path, tiny.load(matching.altered(source, tmp_path / "decoded", weights=decoded)))
        < 1e-9
    )

    ggufsmith.convert(packed, tmp_path / "bf16.gguf", outtype="bf16")
    exact = matching.tensors_of(path)
    experts = [t for t in gguf.GGUFReader(tmp_path / "bf16.gguf").tensors if t.name.endswith("_exps.weight")]
    assert [t.tensor_type.name for t in experts] == ["MXFP4"] * 3 * LAYERS
    for tensor in experts:
        np.testing.assert_array_equal(
            gguf.quants.dequantize(tensor.data, tensor.tensor_type), exact[tensor.name]
        )
