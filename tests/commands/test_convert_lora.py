"""An adapter file gives PEFT's logits under llama.cpp's --lora, or is refused."""

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import ggufsmith
from ggufsmith.cli.main import convert_lora_to_gguf, main
from ggufsmith.errors import SourceError, UnsupportedError, UsageError
from support import encoders, llama, matching, tiny
from support.adapters import trained
from support.folders import change_json, copied
from support.mtp import with_mtp

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SETTINGS = "adapter_config.json"
LINEAR = {"target_modules": "all-linear"}
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
TIED, UNTIED = {"tie_word_embeddings": True}, {"tie_word_embeddings": False}
PATTERNS = {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"1\.self_attn.q_proj": 3, "q_proj": 9}}

# The family, the arguments of its checkpoint, and those of the adapter.
APPLIED = {
    "every linear layer": ("llama", {}, LINEAR),
    "rsLoRA": ("llama", {}, {"use_rslora": True}),
    "patterns": ("llama", {}, PATTERNS),
    "no alpha but a pattern's": ("llama", {}, {"lora_alpha": 0, "alpha_pattern": {"v_proj": 8}}),
    "one layer": ("llama", {}, {"layers_to_transform": [0]}),
    "embedding and head": ("llama", UNTIED, {"target_modules": ["embed_tokens", "lm_head"]}),
    "experts": ("qwen3_moe", {}, {"target_parameters": STACKS, "rank_pattern": {"experts.down_proj": 2}}),
    "experts by their old names": ("qwen3_moe", {}, {"target_modules": ["gate_proj", "up_proj", "gate"]}),
    "reordered value heads": ("qwen3_5_text", {}, LINEAR),
    "those with experts": ("qwen3_5_moe_text", {}, LINEAR | {"target_parameters": STACKS}),
    "one matrix in several tensors": ("qwen3_next", {}, {"target_modules": ["in_proj_qkvz"]}),
    "transposed and interleaved experts": ("gpt_oss", {}, {"target_parameters": STACKS}),
    "layers stored [in, out]": ("gpt2", {}, {"target_modules": ["c_attn", "c_proj"]}),
}
REFUSED = {
    "DoRA": ("llama", {}, {"use_dora": True}),
    "whole tensors .*input_layernorm": ("llama", {}, {"modules_to_save": ["input_layernorm"]}),
    "whole tensors .*lm_head": ("llama", UNTIED, {"modules_to_save": ["lm_head"]}),
    "whole tensors .*bias": ("llama", {"attention_bias": True}, {"bias": "lora_only"}),
    "single tokens": ("llama", UNTIED, {"trainable_token_indices": [5]}),
    "embed_tokens.* tied": ("llama", TIED, {"target_modules": ["embed_tokens"]}),
    "lm_head.* tied": ("llama", TIED, {"target_modules": ["lm_head"]}),
    "attn_q_b": ("deepseek_v3", {}, {"target_modules": ["q_b_proj", "o_proj"]}),
    "changes output.weight": ("deepseek_v3", {}, {"target_modules": ["lm_head"]}),
}


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters") / "pirate"
    trained(tiny.load(tiny.checkpoint("llama")), folder, r=32, **PATTERNS)
    return folder


def assert_gives_pefts_logits(family, base, adapted, folder, **options):
    config = copied(base, folder / "config")
    for file in config.iterdir():
        if file.name != "config.json":
            file.unlink()
    path = ggufsmith.convert_lora(folder / "adapter", folder / "lora.gguf", base=config, **options).path
    ids, logits = llama.logits(matching.to_f32(base, folder, **options), llama.TEXT, "--lora", path)
    reference = tiny.reference_logits(adapted, ids)
    assert llama.logit_errors(logits, reference).max() < matching.tolerance(family)
    with adapted.disable_adapter():
        assert llama.logit_errors(tiny.reference_logits(adapted, ids), reference).max() > 1e-4
    assert ggufsmith.verify(path, base, lora=folder / "adapter").ok


@pytest.mark.parametrize("case", APPLIED)
def test_gives_pefts_logits(case, tmp_path):
    family, base_options, options = APPLIED[case]
    base = tiny.checkpoint(family, **base_options)
    adapted = trained(tiny.load(base), tmp_path / "adapter", **options)
    assert_gives_pefts_logits(family, base, adapted, tmp_path)


@pytest.mark.parametrize("fused", [False, True])
def test_some_experts_with_factors_of_their_own(fused, tmp_path):
    """transformers 4 had a module for each expert's matrix, which PEFT can no longer adapt."""
    family, folder, random = "qwen3_5_moe_text", tmp_path / "adapter", torch.Generator().manual_seed(5)
    base, factors = tiny.checkpoint(family), {}
    merged = tiny.model(family)
    experts = merged.model.layers[1].mlp.experts
    gate, up = experts.gate_up_proj.data.chunk(2, 1)
    stacks = {"gate_proj": gate, "up_proj": up, "down_proj": experts.down_proj.data}
    for expert, matrix in [
        (0, "up_proj"),
        (2, "gate_proj"),
        (2, "up_proj"),
        (3, "down_proj"),
        (11, "up_proj"),
    ]:
        rank, weight = (5 if matrix == "gate_proj" else 3), stacks[matrix][expert]
        a = 0.05 * torch.randn(rank, weight.shape[1], generator=random)
        b = 0.05 * torch.randn(weight.shape[0], rank, generator=random)
        weight += 6 / rank * b @ a
        module = f"base_model.model.model.language_model.layers.1.mlp.experts.{expert}.{matrix}"
        factors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
    factors["base_model.model.model.visual.blocks.0.attn.qkv.lora_A.weight"] = torch.ones(3, 8)
    folder.mkdir()
    save_file(factors, folder / "adapter_model.safetensors")
    (folder / SETTINGS).write_text('{"r": 3, "lora_alpha": 6, "rank_pattern": {"gate_proj": 5}}')
    result = ggufsmith.convert_lora(folder, base=base, fuse_gate_up_exps=fused)
    assert any("vision" in note for note in result.notes)
    whole = matching.to_f32(base, tmp_path, fuse_gate_up_exps=fused)
    assert matching.worst_error(whole, merged, "--lora", result.path) < 1e-9
    assert matching.worst_error(whole, merged) > 1e-6


@pytest.mark.parametrize(
    ("family", "options", "aborts"),
    [
        ("glm4", {"target_modules": ["o_proj"]}, True),
        ("glm4_moe", {"target_modules": ".*shared_experts.down_proj"}, True),
        ("glm4_moe", {"target_parameters": STACKS}, False),
    ],
)
def test_warns_where_only_the_newer_build_runs_the_adapter(family, options, aborts, tmp_path):
    base = tiny.checkpoint(family)
    adapted = trained(tiny.load(base), tmp_path / "adapter", **options)
    result = ggufsmith.convert_lora(tmp_path / "adapter", base=base)
    assert any("newer than build 9222" in note for note in result.notes) == aborts
    path = matching.to_f32(base, tmp_path)
    assert matching.worst_error(path, adapted, "--lora", result.path, newer=aborts) < 1e-9
    if aborts:
        with pytest.raises(AssertionError, match="GGML_ASSERT"):
            llama.logits(path, llama.TEXT, "--lora", result.path)


@pytest.mark.parametrize("name", ["BertForMaskedLM", "RobertaModel"])
def test_an_encoders_adapter_gives_pefts_vectors(name, tmp_path):
    """sentence-transformers trains the bare model, whether or not the checkpoint has a head."""
    live = encoders.model(name)
    base = encoders.save(live, tmp_path / "base")
    adapted = trained(live.base_model, tmp_path / "adapter", **LINEAR)
    path = ggufsmith.convert_lora(tmp_path / "adapter", base=base).path
    plain = matching.to_f32(base, tmp_path)
    ids, vectors = encoders.embed(plain, encoders.TEXT, "--lora", path)
    expected = encoders.run(adapted, ids).last_hidden_state
    merged = matching.to_f32(base, tmp_path, "merged.gguf", lora=tmp_path / "adapter")
    for found in vectors, encoders.embed(merged)[1]:
        assert (
            encoders.error(found, expected) < 2e-6 < 1e-4 < encoders.error(encoders.embed(plain)[1], expected)
        )


def test_quantize_does_not_split_an_adapter(adapter, tmp_path):
    path = ggufsmith.convert_lora(adapter, tmp_path / "lora.gguf").path
    with pytest.raises(UsageError, match="only the first file"):
        ggufsmith.quantize_file(path, tmp_path / "split.gguf", "f16", split_max_tensors=2)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("cause", REFUSED)
def test_what_llama_cpp_cannot_apply_is_refused(cause, tmp_path):
    family, base_options, options = REFUSED[cause]
    trained(tiny.load(tiny.checkpoint(family, **base_options)), tmp_path, **options)
    with pytest.raises(UnsupportedError, match=f"{cause}.* Merge it"):
        ggufsmith.convert_lora(tmp_path)
    assert not list(tmp_path.glob("*.gguf*"))


def test_grown_vocabulary_is_refused(tmp_path):
    model = tiny.load(tiny.checkpoint("llama", **UNTIED))
    model.resize_token_embeddings(model.config.vocab_size + 3, mean_resizing=False)
    trained(model, tmp_path, target_modules=["embed_tokens", "lm_head"])
    with pytest.raises(UnsupportedError, match=r"resizes the vocabulary.* Merge it"):
        ggufsmith.convert_lora(tmp_path)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"hidden_size": 64}, "takes .*q_proj.weight for"),
        ({"num_hidden_layers": 1}, "layers.1.*which the model does not have"),
        ({"num_hidden_layers": 5}, "ends at layer 1"),
    ],
)
def test_adapter_for_another_base_is_refused(adapter, change, cause):
    with pytest.raises(SourceError, match=f"(?s)does not fit this model; it was trained on .*{cause}"):
        ggufsmith.convert_lora(adapter, base=matching.config_of(tiny.checkpoint("llama")) | change)


def test_bad_requests(adapter, tmp_path):
    lost = copied(adapter, tmp_path / "lost")
    for name in (None, str(tmp_path / "gone")):
        change_json(lost / SETTINGS, base_model_name_or_path=name)
        with pytest.raises(SourceError, match="--base"):
            ggufsmith.convert_lora(lost)
    with pytest.raises(SourceError, match=f"has no {SETTINGS}"):
        ggufsmith.convert_lora(tiny.checkpoint("llama"))
    with pytest.raises(UsageError, match="not written as q4_k_m"):
        ggufsmith.convert_lora(adapter, outtype="q4_k_m")


def test_command_writes_the_scripts_names_keys_and_types(adapter, tmp_path):
    folder = copied(adapter, tmp_path)
    change_json(folder / SETTINGS, alora_invocation_tokens=[7, 9])
    flags = [str(folder), "--outtype", "q8_0", "--no-lazy", "--trust-remote-code"]
    assert convert_lora_to_gguf([*flags, "--dry-run"]) == 0 and not list(folder.glob("*.gguf"))
    assert main(["convert-lora", *flags, "--verify"]) == 0
    path = folder / "Pirate-Q8_0-LoRA.gguf"
    read = gguf.GGUFReader(path)
    keys = {key: field.contents() for key, field in read.fields.items()}
    assert keys["general.type"] == "adapter" and keys["general.architecture"] == "llama"
    assert {key: value for key, value in keys.items() if not key.startswith(("GGUF", "general"))} == {
        "adapter.type": "lora",
        "adapter.lora.alpha": 6,
        "adapter.alora.invocation_tokens": [7, 9],
    }
    types = {tensor.name: tensor.tensor_type.name for tensor in read.tensors}
    assert [types[f"blk.1.attn_v.weight.lora_{side}"] for side in "ab"] == ["Q8_0", "F16"]
    assert [group.name for group in ggufsmith.inspect(path).groups] == ["attention"]


def test_verify_finds_another_scale_and_other_factors(adapter, tmp_path):
    path = ggufsmith.convert_lora(adapter, tmp_path / "lora.gguf", "f16").path
    assert ggufsmith.verify(path, adapter).ok
    other = copied(adapter, tmp_path / "other")
    change_json(other / SETTINGS, use_rslora=True)
    assert any("lora_b" in problem for problem in ggufsmith.verify(path, other).problems)
    ggufsmith.edit(path, set={"adapter.lora.alpha": np.float32(12)})
    assert any("adapter.lora.alpha" in problem for problem in ggufsmith.verify(path, adapter).problems)


def test_adapter_and_draft_are_not_taken_for_models(adapter, tmp_path):
    source, _ = with_mtp("qwen3_5_text", tmp_path)
    files = {
        "an adapter": (ggufsmith.convert_lora(adapter, tmp_path / "lora.gguf").path, adapter),
        "a draft": (matching.to_f32(source, tmp_path, draft=True), source),
    }
    for what, (path, origin) in files.items():
        with pytest.raises(UnsupportedError, match=f"is {what}"):
            ggufsmith.verify(path, origin, logits=True)
        with pytest.raises(UnsupportedError, match=f"is {what}"):
            ggufsmith.restore(path, tmp_path / "restored")
        with pytest.raises(SourceError, match=f"is {what}"):
            ggufsmith.evaluate(path, origin)
