"""Checkpoints as MLX, Unsloth and transformers' nested models save them give the original's file."""

import re

import pytest
import torch
from safetensors.torch import load_file, save_file

import ggufsmith
from ggufsmith.errors import UnsupportedError
from support import matching, tiny
from support.folders import assert_refused, change_json, copied, set_weights, weights_of
from support.tiny_configs import EXPERTS

# What MLX calls the family, and the keys that it wants in a config.
MLX = {
    "qwen3_5_text": {"model_type": "qwen3_5", "full_attention_interval": 2},
    "qwen3_5_moe_text": {"model_type": "qwen3_5_moe", "full_attention_interval": 2},
    "qwen3_next": {"full_attention_interval": 2},
    "deepseek_v3": {},
    "granitemoe": {},
    "gpt2": {"n_ctx": 512},
    "ernie4_5_moe": {},
}


def original(family, **options):
    """MLX's GPT-2 has one width of feed-forward layer."""
    return tiny.checkpoint(family, **options, **({"n_inner": None} if family == "gpt2" else {}))


def assert_as_original(family, source, tmp_path):
    notes = ggufsmith.convert(source, tmp_path / "other.gguf", "f32").notes
    matching.assert_same_tensors(tmp_path / "other.gguf", matching.to_f32(original(family), tmp_path))
    return notes


def saved_by_mlx(family, tmp_path, bits=None):
    from mlx_lm import utils

    layout = "fused" if family == "qwen3_5_moe_text" else "published"
    folder = copied(original(family, layout=layout), tmp_path)
    if family == "gpt2":
        set_weights(folder, {k.removeprefix("transformer."): v for k, v in weights_of(folder).items()})
    rope = matching.config_of(folder).get("rope_parameters", {})
    model, config = utils.load_model(folder, model_config=rope | MLX[family])
    if bits:
        model, config = utils.quantize_model(model, config, 32, bits)
        change_json(folder / "config.json", **config)
    (folder / "model.safetensors").unlink()
    utils.save_model(folder, model)
    return folder


@pytest.mark.parametrize("family", [family for family in MLX if family != "ernie4_5_moe"])
def test_saved_by_mlx(family, tmp_path):
    assert_as_original(family, saved_by_mlx(family, tmp_path), tmp_path)


@pytest.mark.parametrize(
    ("family", "bits", "words"), [("granitemoe", 4, "--dequantize"), ("ernie4_5_moe", None, "e_score")]
)
def test_what_mlx_has_lost_is_refused_in_one_line(family, bits, words, tmp_path):
    assert_refused(saved_by_mlx(family, tmp_path, bits), tmp_path, UnsupportedError, "MLX", words)


def test_mlxs_norms_are_never_shifted_twice(tmp_path):
    folder = saved_by_mlx("qwen3_next", tmp_path)
    weights = load_file(folder / "model.safetensors")
    weights = {k: v.transpose(1, 2).contiguous() if "conv1d" in k else v.clone() for k, v in weights.items()}
    save_file(weights, folder / "model.safetensors", {"format": "mlx"})
    assert_refused(folder, tmp_path, UnsupportedError, "MLX")


@pytest.mark.parametrize(
    ("body", "head", "tower"),
    [
        ("model.language_model.", "", "model.language_model.visual."),
        ("model.language_model.language_model.language_model.", "", "model.language_model.visual."),
        ("model.language_model.model.", "model.language_model.", "model.vision_tower.vision_model."),
        ("language_model.model.", "language_model.", "vision_tower."),
        ("model.model.", "model.", "model.model.visual."),
        ("model.", "", "model.language_model.visual."),
    ],
)
def test_nested_to_any_depth(body, head, tower, tmp_path):
    source = tiny.checkpoint("qwen3_5_text")
    weights = {
        head + name
        if name.startswith("lm_head")
        else body + re.sub(r"model\.(language_model\.)?", "", name): weight
        for name, weight in matching.weights_of(source).items()
    }
    weights[f"{tower}blocks.0.attn.qkv.weight"] = torch.ones(8, 8)
    nested = matching.altered(source, tmp_path / "nested", weights=weights)
    assert any("tower" in note for note in assert_as_original("qwen3_5_text", nested, tmp_path))


def unsloths(module, part, tensor):
    return {f"{module}s.{expert}.{part}": each for expert, each in enumerate(tensor)}


def parted(module, part, tensor):
    if module.endswith("down_proj"):
        return {f"{module}.{part}": tensor}
    return {f"{module.replace('gate_up', n)}.{part}": tensor[:, i::2] for i, n in enumerate(("gate", "up"))}


def parted_per_expert(module, part, tensor):
    return {
        name.replace("experts.", f"experts.{expert}."): stacked[expert]
        for name, stacked in parted(module, part, tensor).items()
        for expert in range(EXPERTS)
    }


@pytest.mark.parametrize("arrange", [unsloths, parted, parted_per_expert])
def test_gpt_oss_with_linear_experts(arrange, tmp_path):
    source, weights = tiny.checkpoint("gpt_oss"), {}
    for name, weight in matching.weights_of(source).items():
        if ".experts." not in name:
            weights[name.replace("router.", "router.linear.") if arrange is unsloths else name] = weight
        elif name.endswith("_bias"):
            weights |= arrange(name.removesuffix("_bias"), "bias", weight)
        else:
            weights |= arrange(name, "weight", weight.transpose(1, 2))
    assert_as_original("gpt_oss", matching.altered(source, tmp_path / "linear", weights=weights), tmp_path)


def test_fused_experts_that_a_quantizer_has_parted_again(tmp_path):
    source, usual = tiny.checkpoint("mixtral"), {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
    weights = {
        re.sub(r"w\d", lambda found: usual[found[0]], name.replace("block_sparse_moe", "mlp")): weight
        for name, weight in matching.weights_of(source).items()
    }
    assert_as_original("mixtral", matching.altered(source, tmp_path / "parted", weights=weights), tmp_path)
