"""`lora=` gives what PEFT's own merge gives."""

import json

import numpy as np
import peft
import pytest
import torch

import ggufsmith
from ggufsmith.errors import SourceError, UnsupportedError, UsageError
from ggufsmith.gguf_io.header import read_header
from support import tiny
from support.folders import (
    assert_refused,
    change_json,
    change_weights,
    copied,
    set_weights,
    values_of,
    weights_of,
)
from support.quantizers import bitsandbytes_4bit, quantized_copies

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ADAPTER = "adapter_model.safetensors"
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"
EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
TIED, UNTIED = {"tie_word_embeddings": True}, {"tie_word_embeddings": False}

# The family, the arguments of its checkpoint, and those of the adapter.
CASES = {
    "every linear layer": ("llama", {}, {"target_modules": "all-linear"}),
    "rsLoRA": ("llama", {}, {"use_rslora": True}),
    "patterns": (
        "llama",
        {},
        {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"1\.self_attn.q_proj": 3, "q_proj": 9}},
    ),
    "DoRA": ("llama", {}, {"use_dora": True}),
    "biases": ("llama", {"attention_bias": True}, {"bias": "all"}),
    "saved modules": ("llama", UNTIED, {"modules_to_save": ["lm_head", "embed_tokens", "input_layernorm"]}),
    "embedding and head": ("llama", UNTIED, {"target_modules": ["embed_tokens", "lm_head"]}),
    "tied embedding": ("llama", TIED, {"target_modules": ["embed_tokens"]}),
    "tied embedding and head": ("llama", TIED, {"target_modules": ["embed_tokens", "lm_head"]}),
    "saved head of a tied model": ("llama", TIED, {"modules_to_save": ["lm_head"]}),
    "saved embedding of a tied model": ("llama", TIED, {"modules_to_save": ["embed_tokens"]}),
    "saved and kept tied": (
        "llama",
        TIED,
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ),
    "layers stored [in, out]": ("gpt2", {}, {"target_modules": ["c_attn", "c_proj"]}),
    "experts": ("qwen3_moe", {}, EXPERTS | {"rank_pattern": {"experts.down_proj": 2}}),
    "experts by their old names": ("qwen3_moe", {}, {"target_modules": ["gate_proj", "up_proj", "gate"]}),
    "fused experts": ("qwen3_moe", {"layout": "fused"}, EXPERTS),
    "square experts": (
        "qwen3_moe",
        {"moe_intermediate_size": 128},
        {"target_parameters": ["experts.down_proj"]},
    ),
    "saved experts": ("qwen3_moe", {}, {"modules_to_save": ["experts"]}),
    "experts named w1": ("minimax_m2", {}, EXPERTS),
    "Granite's experts": (
        "granitemoe",
        {},
        {"target_parameters": [*EXPERTS["target_parameters"], "router.weight"]},
    ),
    "renamed on loading": (
        "hy_v3",
        {},
        {"target_modules": "all-linear", "target_parameters": ["gate.weight"]},
    ),
    "transposed experts": ("gpt_oss", {}, EXPERTS),
    "DBRX's experts": ("dbrx", {}, {"target_modules": ["Wqkv"], "target_parameters": ["mlp.w2", "mlp.v1"]}),
}


def trained(model, **options):
    settings = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "v_proj"], **options})
    adapted = peft.get_peft_model(model, settings)
    random = torch.Generator().manual_seed(2)
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn(parameter.shape, generator=random)
    return adapted


def tensors_in(source, path, **options):
    ggufsmith.convert(source, path, "f32", **options)
    header = read_header(path)
    return [(info.name, info.shape) for info in header.tensors], np.fromfile(
        path, "f4", offset=header.data_offset
    )


def assert_same(ours, theirs):
    assert ours[0] == theirs[0]
    assert np.allclose(ours[1], theirs[1], rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("case", CASES)
def test_equals_pefts_merge(case, tmp_path):
    family, base_options, options = CASES[case]
    base = tiny.checkpoint(family, **base_options)
    adapted = trained(tiny.load(base), **options)
    adapted.save_pretrained(tmp_path / "adapter")
    saved = tensors_in(base, tmp_path / "saved.gguf", lora=tmp_path / "adapter")
    live = tensors_in(adapted, tmp_path / "live.gguf", tokenizer=base)
    merged = tensors_in(adapted.merge_and_unload(), tmp_path / "merged.gguf", tokenizer=base)
    assert_same(saved, merged)
    assert_same(live, merged)


@pytest.mark.parametrize("layout", ["published", "fused"])
def test_an_adapter_for_each_expert_as_transformers_4_made_them(layout, tmp_path):
    published = tiny.checkpoint("qwen3_moe")
    random = torch.Generator().manual_seed(3)
    factors = {}
    for name, weight in weights_of(published).items():
        if ".experts." in name:
            module = f"base_model.model.{name.removesuffix('.weight')}"
            factors[f"{module}.lora_A.weight"] = 0.1 * torch.randn(4, weight.shape[1], generator=random)
            factors[f"{module}.lora_B.weight"] = 0.1 * torch.randn(weight.shape[0], 4, generator=random)
    peft.LoraConfig(r=4, lora_alpha=6, target_modules=["gate_proj", "up_proj", "down_proj"]).save_pretrained(
        tmp_path
    )
    set_weights(tmp_path, factors, ADAPTER)
    merged = peft.PeftModel.from_pretrained(tiny.load(published), tmp_path).merge_and_unload()
    ours = tensors_in(tiny.checkpoint("qwen3_moe", layout=layout), tmp_path / "ours.gguf", lora=tmp_path)
    assert_same(ours, tensors_in(merged, tmp_path / "merged.gguf", tokenizer=published))


@pytest.mark.parametrize("tying", [TIED, UNTIED])
def test_new_tokens_come_with_the_adapter(tying, tmp_path):
    base = tiny.checkpoint("llama", **tying)
    model, tokenizer = tiny.load(base), tiny.tokenizer()
    tokenizer.add_tokens([f"<new{number}>" for number in range(40)])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    adapted = trained(model)
    adapted.save_pretrained(tmp_path, safe_serialization=False)
    tokenizer.save_pretrained(tmp_path)
    ours = tensors_in(base, tmp_path / "ours.gguf", lora=tmp_path)
    assert_same(ours, tensors_in(adapted.merge_and_unload(), tmp_path / "merged.gguf", tokenizer=tokenizer))
    assert read_header(tmp_path / "ours.gguf").metadata["tokenizer.ggml.tokens"][-1] == "<new39>"


NEW = [355, 7, 352, 353, 354]
NEW_TOKENS = {
    "saved embedding and head": {"modules_to_save": ["embed_tokens", "lm_head"]},
    "saved head": {"modules_to_save": ["lm_head"]},
    "saved embedding": {"modules_to_save": ["embed_tokens"]},
    "saved and kept tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "rows": {"trainable_token_indices": NEW},
    "rows of both": {"trainable_token_indices": {"embed_tokens": NEW, "lm_head": NEW}},
    "other rows of each": {"trainable_token_indices": {"embed_tokens": NEW, "lm_head": NEW[:2]}},
}


@pytest.mark.parametrize("tying", [TIED, UNTIED], ids=["tied", "untied"])
@pytest.mark.parametrize("way", NEW_TOKENS)
def test_training_new_tokens_equals_pefts_merge(way, tying, tmp_path):
    base = tiny.checkpoint("llama", **tying)
    model = tiny.load(base)
    model.resize_token_embeddings(356, mean_resizing=False)
    adapted = trained(model, **NEW_TOKENS[way])
    adapted.save_pretrained(tmp_path / "adapter")
    saved = tensors_in(base, tmp_path / "saved.gguf", lora=tmp_path / "adapter")
    live = tensors_in(adapted, tmp_path / "live.gguf", tokenizer=base)
    merged = tensors_in(adapted.merge_and_unload(), tmp_path / "merged.gguf", tokenizer=base)
    assert_same(saved, merged)
    assert_same(live, merged)


def test_trained_rows_alone_extend_the_embedding(tmp_path):
    base = tiny.checkpoint("llama", **TIED)
    model = tiny.load(base)
    model.resize_token_embeddings(356, mean_resizing=False)
    adapted = peft.get_peft_model(model, peft.TrainableTokensConfig(token_indices=NEW, init_weights=False))
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    saved = tensors_in(base, tmp_path / "saved.gguf", lora=tmp_path / "adapter")
    live = tensors_in(adapted, tmp_path / "live.gguf", tokenizer=base)
    merged = tensors_in(adapted.merge_and_unload(), tmp_path / "merged.gguf", tokenizer=base)
    assert_same(saved, merged)
    assert_same(live, merged)


def test_an_adapter_does_not_hide_that_the_base_lacks_its_head(tmp_path):
    base = copied(tiny.checkpoint("llama", **UNTIED), tmp_path)
    adapted = trained(tiny.load(base), target_modules=["embed_tokens"])
    adapted.save_pretrained(tmp_path / "adapter")
    change_weights(base, {"lm_head.weight": None})
    assert_refused(base, tmp_path, SourceError, "lm_head", lora=tmp_path / "adapter")


def test_on_a_quantized_base(tmp_path):
    settings = {"quant_method": "bitsandbytes"}
    stored, decoded = quantized_copies(tiny.checkpoint("llama"), tmp_path, bitsandbytes_4bit("nf4"), settings)
    adapted = trained(tiny.load(decoded))
    adapted.save_pretrained(tmp_path / "adapter")
    ours = values_of(stored, lora=tmp_path / "adapter")
    for name, merged in adapted.merge_and_unload().named_parameters():
        assert np.allclose(ours[name], merged.detach(), rtol=1e-6, atol=1e-7)


def setting(**changes):
    return lambda folder: change_json(folder / "adapter_config.json", **changes)


def tensors(changes):
    return lambda folder: change_weights(folder, changes, ADAPTER)


def for_another_layer(folder):
    moved = {key.replace(".0.", ".7."): value for key, value in weights_of(folder, ADAPTER).items()}
    set_weights(folder, moved, ADAPTER)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        (setting(peft_type="IA3"), UnsupportedError, "IA3"),
        (setting(init_lora_weights="pissa"), UnsupportedError, "pissa"),
        (setting(lora_bias=True), UnsupportedError, "lora_bias"),
        (setting(use_qalora=True), UnsupportedError, "use_qalora"),
        (setting(layer_replication=[[0, 2], [1, 2]]), UnsupportedError, "layer_replication"),
        (setting(trainable_token_indices=[1]), SourceError, "trainable_token_indices"),
        (setting(alora_invocation_tokens=[1]), UnsupportedError, "alora"),
        (setting(use_dora=True), SourceError, "magnitude"),
        (setting(r=2), SourceError, "rank 4"),
        (setting(lora_alpha="16"), SourceError, "lora_alpha"),
        (setting(rank_pattern={"(": 2}), SourceError, "rank_pattern"),
        (tensors({f"{QUERY}.lora_B.weight": None}), SourceError, "lacks lora_B"),
        (tensors({f"{QUERY}.lora_A.weight": torch.ones(4, 64)}), SourceError, "does not fit"),
        (tensors({f"{QUERY}.lora_B.weight": torch.ones(64, 4)}), SourceError, "does not fit"),
        (tensors({f"{QUERY}.lora_E": torch.ones(4)}), SourceError, "lora_E"),
        (tensors({f"{QUERY}.lora_A.weight": torch.full((4, 128), torch.nan)}), SourceError, "NaN"),
        (for_another_layer, SourceError, "layers.7.self_attn.q_proj.weight, which the model does not have"),
        (lambda folder: (folder / ADAPTER).unlink(), SourceError, ADAPTER),
        (lambda folder: (folder / "adapter_config.json").write_text(json.dumps([])), SourceError, "object"),
    ],
)
def test_is_refused(change, error, words, tmp_path):
    trained(tiny.model("llama")).save_pretrained(tmp_path / "adapter")
    change(tmp_path / "adapter")
    assert_refused(tiny.checkpoint("llama"), tmp_path, error, words, lora=tmp_path / "adapter")


def test_a_live_adapter_is_never_merged_twice_or_lost():
    adapted, tokenizer = trained(tiny.model("llama")), tiny.checkpoint("llama")
    with pytest.raises(UsageError, match="PEFT model itself"):
        ggufsmith.plan(adapted.state_dict(), config=adapted.config, tokenizer=tokenizer)
    adapted.merge_adapter()
    with pytest.raises(UnsupportedError, match="merged in place"):
        ggufsmith.plan(adapted, tokenizer=tokenizer)
