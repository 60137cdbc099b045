"""What a declaration alone is enough for, shown on declarations that no other layer has heard of."""

import gguf
import numpy as np
import pytest
import torch

import ggufsmith
from ggufsmith import archs
from ggufsmith.archs import registry
from ggufsmith.archs.declaration import declare
from ggufsmith.errors import SourceError, UnsupportedError
from support import matching, tiny
from support.moe_blocks import trace


@pytest.fixture
def plug_in(monkeypatch):
    """Registers declarations. test_registry.py covers the entry points that do so for a package."""
    return lambda *declared: monkeypatch.setattr(registry, "_plug_ins", lambda: (declared, ()))


def newcomer(**traits):
    @archs.architecture(
        "newcomer",
        "NewcomerForCausalLM",
        *archs.decoder(),
        *archs.mixture("num_experts"),
        archs.Rope(),
        model_type="newcomer",
        **traits,
    )
    def declared(h, m):
        archs.embeddings_and_head(h, m)
        for b in m.blocks("model.layers", h.layers):
            archs.norms(h, b)
            archs.attention(h, b, qk_norm="all heads")
            archs.router(h, b.within("mlp"))
            archs.routed_experts(h, b.within("mlp"))

    return declared


@pytest.fixture
def moe(tmp_path):
    """To transformers this is an OLMoE, by its model type. Its class is no built-in family's."""
    source = tiny.checkpoint("olmoe")
    config = matching.config_of(source) | {"architectures": ["NewcomerForCausalLM"]}
    return matching.altered(source, tmp_path / "newcomer", config=config)


def engine_error(path):
    block = trace("olmoe")
    with ggufsmith.load_engine(path, threads=1) as engine:
        found = engine.forward(engine.layers[-1], block.hidden, block.logits)
    return np.linalg.norm(found - block.out) / np.linalg.norm(block.out)


def test_a_new_moe_converts_calibrates_and_runs_in_our_engine(plug_in, moe, tmp_path):
    plug_in(newcomer(router=archs.Router(normalize=False)))
    text = tmp_path / "text.txt"
    text.write_text(" ".join(map(str, range(400))))
    plain, solved, exact = (tmp_path / f"{name}.gguf" for name in ("plain", "solved", "exact"))
    ggufsmith.convert(moe, exact, "q8_0", verify=True)
    ggufsmith.convert(moe, plain, "q4_0", pure=True)
    ggufsmith.convert(moe, solved, "q4_0", pure=True, calibration=text, calibration_tokens=512, verify=True)
    assert gguf.GGUFReader(solved).fields["general.architecture"].contents() == "newcomer"
    experts = [
        next(one.data for one in gguf.GGUFReader(path).tensors if one.name == "blk.0.ffn_up_exps.weight")
        for path in (plain, solved)
    ]
    assert not np.array_equal(*experts)
    # Rounding adds about 0.5% to each of six operands at 8 bits, and 9% to each of three matrices at 4.
    assert engine_error(exact) < 0.02
    assert engine_error(solved) < 0.25

    plug_in(newcomer(router=archs.Router(normalize=True)))
    assert engine_error(exact) > 0.25
    plug_in(newcomer())
    with pytest.raises(UnsupportedError, match=r"'newcomer'.*unknown to the engine"):
        ggufsmith.load_engine(exact)


def test_a_declaration_gives_its_tokens_their_roles(plug_in, moe, tmp_path):
    plug_in(newcomer(tokenizer=archs.Tokenizer(roles={"eom": "<|im_start|>"})))
    keys = gguf.GGUFReader(matching.to_f32(moe, tmp_path)).fields
    expected = tiny.tokenizer().convert_tokens_to_ids("<|im_start|>")
    assert keys["tokenizer.ggml.eom_token_id"].contents() == expected


@archs.architecture(
    "clip",
    "LlamaForCausalLM",
    archs.Field("width", "vision_config.hidden_size", archs.kinds.size, gguf="vision.embedding_length"),
    model_type="llama",
    body="visual",
    file_kind="projector",
)
def projector(h, m):
    m["mm.0"] = m.take("visual.merger.weight", h.width, 32).transposed()


MERGER = np.random.default_rng(0).standard_normal((64, 32), np.float32)


def with_tower(folder, **tensors):
    source = tiny.checkpoint("llama")
    weights = matching.weights_of(source) | {name: torch.from_numpy(one) for name, one in tensors.items()}
    config = matching.config_of(source) | {"vision_config": {"hidden_size": 64}}
    return matching.altered(source, folder, weights=weights, config=config)


def write_projector(source, path):
    return ggufsmith.convert(source, path, "q8_0", mmproj=True, verify=True).path


@pytest.mark.parametrize("prefix", ["visual", "model.visual"])
def test_one_checkpoint_gives_a_text_model_and_a_projector(plug_in, prefix, tmp_path):
    plug_in(projector)
    source = with_tower(tmp_path / "both", **{f"{prefix}.merger.weight": MERGER})
    config = matching.config_of(source)
    assert [known.file_kind for known in registry.declarations_of(config)] == ["text", "projector"]
    text = matching.to_f32(source, tmp_path)
    files = ggufsmith.convert(source, tmp_path / "m.gguf", "q4_0", companions=True, verify=True).files
    assert [(file.path.name, file.outtype) for file in files] == [
        ("m.gguf", "q4_0"),
        ("mmproj-m.gguf", "q8_0"),
    ]
    assert ggufsmith.verify(files[1].path, source).ok
    assert matching.worst_error(text, tiny.model("llama")) < 1e-9

    for file in source.glob("token*"):
        file.unlink()
    written = gguf.GGUFReader(write_projector(source, tmp_path / "mmproj.gguf"))
    keys = {key: field.contents() for key, field in written.fields.items()}
    assert (keys["general.architecture"], keys["general.type"]) == ("clip", "mmproj")
    assert keys["clip.vision.embedding_length"] == 64
    assert [key for key in keys if key.startswith("tokenizer.")] == []
    [tensor] = written.tensors
    assert (tensor.name, tensor.tensor_type.name) == ("mm.0.weight", "Q8_0")
    expected = gguf.quantize(np.ascontiguousarray(MERGER.T), gguf.GGMLQuantizationType.Q8_0)
    np.testing.assert_array_equal(tensor.data, expected)


def test_a_projector_must_account_for_its_whole_tower(plug_in, tmp_path):
    plug_in(projector)
    source = with_tower(tmp_path / "both", **{"visual.merger.weight": MERGER, "visual.extra": MERGER + 1})
    with pytest.raises(SourceError, match=r"visual\.extra is not part of the clip model"):
        write_projector(source, tmp_path / "mmproj.gguf")


def test_a_kind_that_the_model_lacks_is_refused():
    with pytest.raises(UnsupportedError, match=r"gives no projector file.*: text"):
        registry.find({"architectures": ["GPT2LMHeadModel"]}, "projector")


def test_the_first_release_s_spellings_still_work():
    @archs.architecture(
        "old",
        "OldForCausalLM",
        *archs.decoder(vocab=8, hidden=8, ffn=8, layers=1, heads=1, context=8, eps=1e-5, tied=True),
        archs.Rule("shallow", lambda h: "too deep" if h.layers > 1 else None, engine=True),
        model_type="old",
    )
    def old(h, m):
        archs.embeddings_and_head(h, m, engine_ties=False)
        assert m.ledger.shapes is None

    assert "output.weight" in declare(old, {}, None).tensors
    with pytest.raises(UnsupportedError, match="too deep"):
        declare(old, {"num_hidden_layers": 2}, None)
