"""Tiny embedding and reranking models, against transformers and the real llama.cpp."""

import json
import shutil

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file

import ggufsmith
from ggufsmith.archs import registry
from ggufsmith.archs.declaration import declare
from ggufsmith.errors import SourceError, UnsupportedError, UsageError
from support import encoders, matching, tiny, vision

MEAN = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False}
# ggml's GELU is the tanh form, read from a table of f16 values.
GELU, EXACT = 2e-6, 1e-9
ENCODERS = {
    "BertForMaskedLM": GELU,
    "RobertaForTokenClassification": GELU,
    "DistilBertModel": GELU,
    "ModernBertForMaskedLM": GELU,
    "NomicBertModel": EXACT,
    "Gemma3TextModel": GELU,
}
CLASSIFIERS = [f"{family}ForSequenceClassification" for family in ("Bert", "Roberta", "ModernBert", "Qwen3")]


def converted(live, tmp_path, name="model", *, options=None, **saving):
    folder = encoders.save(live, tmp_path / name, **saving)
    notes, path = [], tmp_path / f"{name}.gguf"
    ggufsmith.convert(folder, path, outtype="f32", on_note=notes.append, **options or {})
    return folder, path, " ".join(notes)


def assert_verifies(path, folder, name):
    result = ggufsmith.verify(path, folder, logits=True, prompt="Où est la gare?\tThe\nrouter", threads=1)
    assert result.ok, result.problems
    assert [check.name for check in result.checks[-2:]] == ["token ids", name]
    return " ".join(result.notes)


def test_every_embedding_declaration_is_run_here():
    ours = [known for known in registry.built_in() if known.file_kind == "embedding"]
    assert ours
    assert [known.classes[0] for known in ours if not {*ENCODERS, *CLASSIFIERS} & set(known.classes)] == []


@pytest.mark.parametrize(("name", "bound"), ENCODERS.items())
def test_each_token_has_the_vector_of_transformers(name, bound, tmp_path):
    live = encoders.model(name)
    folder, path, notes = converted(live, tmp_path)
    assert "names no pooling" in notes
    assert ("gives the encoder's vectors" in notes) == ("For" in name)
    for newer in False, True:
        ids, vectors = encoders.embed(path, newer=newer)
        assert len(ids) > 40
        assert encoders.error(vectors, encoders.run(live.base_model, ids).last_hidden_state) < bound
    assert_verifies(path, folder, "embeddings")
    ggufsmith.convert(live, tmp_path / "live.gguf", outtype="f32", tokenizer=folder)
    matching.assert_same_tensors(path, tmp_path / "live.gguf")


@pytest.mark.parametrize(
    ("name", "pooling", "row"),
    [
        ("BertModel", {"pooling_mode_cls_token": True}, 0),
        ("Qwen3Model", {"pooling_mode_lasttoken": True}, -1),
        ("LlamaModel", {"pooling_mode": "lasttoken"}, -1),
    ],
)
def test_pooling_comes_from_the_folder(name, pooling, row, tmp_path):
    live = encoders.model(name)
    folder, path, _ = converted(live, tmp_path, pooling=pooling)
    ids, vector = encoders.embed(path)
    assert encoders.error(vector, encoders.run(live, ids).last_hidden_state[0, row]) < ENCODERS.get(
        name, GELU
    )
    assert_verifies(path, folder, "embeddings")


def test_dense_modules_follow_the_pooling(tmp_path):
    live, random = encoders.model("Gemma3TextModel"), torch.Generator().manual_seed(2)
    dense = [torch.randn(shape, generator=random) for shape in ((96, 48), (48, 96))]
    options = {"sentence_transformers_dense_modules": True}
    folder, path, _ = converted(live, tmp_path, pooling=MEAN, dense=dense, options=options)
    for newer in False, True:
        ids, vector = encoders.embed(path, newer=newer)
        mean = encoders.run(live, ids).last_hidden_state[0].mean(0)
        assert encoders.error(vector, dense[1] @ dense[0] @ mean) < GELU
    assert_verifies(path, folder, "embeddings")
    _, path, notes = converted(live, tmp_path, "without", pooling=MEAN, dense=dense)
    assert "lacks the model's Dense modules (2_Dense, 3_Dense)" in notes
    assert encoders.error(encoders.embed(path)[1], mean) < GELU
    with pytest.raises(UnsupportedError, match="no place in bert"):
        converted(encoders.model("BertModel"), tmp_path, "bert", pooling=MEAN, dense=dense, options=options)


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_a_classifier_gives_the_scores_of_transformers(name, tmp_path):
    live = encoders.model(name, id2label={0: "low", 1: "middle", 2: "high"}, classifier_pooling="mean")
    folder, path, notes = converted(live, tmp_path)
    for newer in False, True:
        ids, scores = encoders.embed(path, newer=newer)
        expected = encoders.run(live, ids).logits
        assert encoders.error(scores, expected.softmax(1) if "Qwen3" in name else expected) < GELU
    (labels,) = (
        field for key, field in gguf.GGUFReader(path).fields.items() if key.endswith("output_labels")
    )
    assert labels.contents() == ["low", "middle", "high"]
    for said in notes, assert_verifies(path, folder, "scores"):
        assert ("Do not rerank" in said) == name.startswith("Bert")


def test_modernbert_warns_of_what_only_the_newer_build_computes(tmp_path):
    live = encoders.model("ModernBertForSequenceClassification", hidden_activation="silu")
    _, path, notes = converted(live, tmp_path)
    assert "classifier_pooling is cls" in notes
    assert "hidden_activation is silu" in notes
    ids, scores = encoders.embed(path, newer=True)
    expected = encoders.run(live, ids).logits
    assert encoders.error(scores, expected) < EXACT < 1e-3 < encoders.error(encoders.embed(path)[1], expected)


def test_qwen3_with_one_score_gives_its_sigmoid(tmp_path):
    live = encoders.model("Qwen3ForSequenceClassification", num_labels=1)
    folder, path, _ = converted(live, tmp_path)
    ids, scores = encoders.embed(path)
    assert encoders.error(scores, encoders.run(live, ids).logits.sigmoid()) < EXACT
    assert_verifies(path, folder, "scores")


def add_answers(folder):
    saved = json.loads(tiny.tokenizer().backend_tokenizer.to_str())
    answers = [len(saved["model"]["vocab"]), len(saved["model"]["vocab"]) + 1]
    saved["model"]["vocab"] |= dict(zip(("yes", "no"), answers, strict=True))
    (folder / "tokenizer.json").write_text(json.dumps(saved))
    return answers


def add_logit_score(folder, **ids):
    (folder / "score").mkdir()
    (folder / "score" / "config.json").write_text(json.dumps(ids))
    (folder / "modules.json").write_text('[{"path": "score", "type": "modules.LogitScore"}]')


@pytest.mark.parametrize("tied", [False, True])
def test_qwen3_reranker_scores_a_pair_by_its_answer(tied, tmp_path):
    live = encoders.model("Qwen3ForCausalLM", tie_word_embeddings=tied)
    folder = encoders.save(live, tmp_path / ("Qwen3-Reranker-tiny" if tied else "renamed"))
    answers = add_answers(folder)
    (folder / "README.md").write_text("" if tied else "# Qwen3-Reranker-0.6B\n")
    path = matching.to_f32(folder, tmp_path)
    ids, scores = encoders.embed(path)
    assert encoders.error(scores, encoders.run(live, ids).logits[0, -1, answers].softmax(0)) < EXACT
    assert_verifies(path, folder, "scores")
    template = gguf.GGUFReader(path).fields["tokenizer.chat_template.rerank"].contents()
    assert "<Query>: {query}\n<Document>: {document}<|im_end|>" in template


def test_qwen3_vl_reranker_has_its_score_and_its_own_prompt(tmp_path):
    live = vision.model("qwen3_vl")
    folder = encoders.save(live, tmp_path / "Qwen3-VL-Reranker-tiny")
    answers = add_answers(folder)
    path = matching.to_f32(folder, tmp_path)
    ids, scores = encoders.embed(path)
    assert encoders.error(scores, encoders.run(live, ids).logits[0, -1, answers].softmax(0)) < EXACT
    assert_verifies(path, folder, "scores")
    template = gguf.GGUFReader(path).fields["tokenizer.chat_template.rerank"].contents()
    assert template.endswith("<Query>:{query}\n<Document>:{document}<|im_end|>\n<|im_start|>assistant\n")


@pytest.mark.parametrize(
    ("name", "false", "warning"),
    [
        ("LlamaForCausalLM", 5, "only generates text"),
        ("Qwen3ForCausalLM", None, "not give this model's scores"),
    ],
)
def test_a_score_that_llama_cpp_lacks_is_not_lost_in_silence(name, false, warning, tmp_path):
    folder = encoders.save(encoders.model(name), tmp_path / "model")
    add_logit_score(folder, true_token_id=7, false_token_id=false)
    assert warning in " ".join(ggufsmith.plan(folder).notes)


def test_nomics_own_spellings_give_the_same_vector(tmp_path):
    folder, path, _ = converted(encoders.model("NomicBertModel"), tmp_path, pooling=MEAN)
    config = {"architectures": ["NomicBertModel"], "n_embd": 48, "n_inner": 80, "n_head": 4, "n_layer": 2}
    config |= {
        "max_trained_positions": 150,
        "n_positions": 8192,
        "layer_norm_epsilon": 1e-3,
        "vocab_size": 384,
    }
    config |= {"rotary_emb_base": 300, "type_vocab_size": 3, "activation_function": "swiglu"}
    (folder / "config.json").write_text(json.dumps(config))
    assert (encoders.embed(matching.to_f32(folder, tmp_path, "own.gguf"))[1] == encoders.embed(path)[1]).all()


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return converted(encoders.model("BertModel"), tmp_path_factory.mktemp("bert"), pooling=MEAN)[:2]


def test_verify_catches_other_weights_and_other_pooling(bert, tmp_path):
    folder, path = bert
    other = encoders.save(encoders.model("BertModel"), tmp_path / "cls", pooling={"pooling_mode": "cls"})
    problems = " ".join(ggufsmith.verify(path, other, logits=True, prompt="a b", threads=1).problems)
    assert "bert.pooling_type is 1" in problems
    assert "the embeddings' error" in problems

    weights = load_file(folder / "model.safetensors")
    query, key = (f"encoder.layer.1.attention.self.{name}.weight" for name in ("query", "key"))
    weights[query], weights[key] = weights[key], weights[query]
    other = encoders.save(encoders.model("BertModel"), tmp_path / "swapped", pooling=MEAN)
    save_file(weights, other / "model.safetensors")
    result = ggufsmith.verify(path, other, logits=True, prompt="a b c", threads=1)
    assert [check.name for check in result.checks if not check.ok] == ["weights", "embeddings"]


def test_verify_takes_a_model_in_memory(bert, tmp_path):
    live = encoders.model("BertForSequenceClassification")
    path = matching.to_f32(live, tmp_path, tokenizer=bert[0])
    result = ggufsmith.verify(path, live, tokenizer=bert[0], logits=True, prompt="a b", threads=1)
    assert result.ok, result.problems
    assert result.checks[-1].name == "scores"


def test_a_quantized_encoder_runs(tmp_path):
    live = encoders.model("BertModel", hidden_size=256, intermediate_size=512)
    folder = encoders.save(live, tmp_path / "wide", pooling=MEAN)
    ggufsmith.convert(folder, tmp_path / "q.gguf", outtype="q4_k_m", verify=True)
    ids, vector = encoders.embed(tmp_path / "q.gguf")
    assert EXACT < encoders.error(vector, encoders.run(live, ids).last_hidden_state.mean(1)) < 0.05
    with pytest.raises(UnsupportedError, match="embedding or reranking model"):
        ggufsmith.convert(folder, tmp_path / "c.gguf", outtype="q4_k_m", calibrate=True)


def test_commands_for_text_generators_say_so(bert, tmp_path):
    folder, path = bert
    (text := tmp_path / "text.txt").write_text(encoders.TEXT)
    for command in (
        lambda: ggufsmith.calibrate(folder, tmp_path / "matrix.gguf"),
        lambda: ggufsmith.evaluate(path, folder, text=text),
        lambda: ggufsmith.restore(path, tmp_path / "restored"),
    ):
        with pytest.raises(UnsupportedError, match="embedding or reranking model"):
            command()
    assert list(tmp_path.iterdir()) == [text]


@pytest.mark.parametrize(
    ("name", "content", "error", "message"),
    [
        ("1_Pooling/config.json", {"pooling_mode_max_tokens": True}, UnsupportedError, "mode is max_tokens"),
        ("1_Pooling/config.json", {**MEAN, "pooling_mode_cls_token": True}, UnsupportedError, "mean and cls"),
        ("1_Pooling/config.json", {"pooling_mode": "weightedmean"}, UnsupportedError, "is weightedmean"),
        ("1_Pooling/config.json", None, SourceError, "with its subfolders"),
        ("modules.json", {"type": 3}, SourceError, "must list modules"),
        ("modules.json", [{"type": "Pooling", "path": "../other"}], SourceError, "outside the checkpoint"),
        ("modules.json", None, UsageError, "Leave out --sentence-transformers-dense-modules"),
    ],
)
def test_bad_modules_are_refused(name, content, error, message, bert, tmp_path):
    folder = shutil.copytree(bert[0], tmp_path / "copy")
    (folder / name).unlink()
    if content is not None:
        (folder / name).write_text(json.dumps(content))
    with pytest.raises(error, match=message):
        ggufsmith.convert(folder, tmp_path / "out.gguf", sentence_transformers_dense_modules=True)
    assert not (tmp_path / "out.gguf").exists()


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("BertModel", "position_embedding_type", "relative_key"),
        ("BertModel", "hidden_act", "relu"),
        ("XLMRobertaModel", "is_decoder", True),
        ("ModernBertModel", "norm_bias", True),
        ("ModernBertModel", "layer_types", ["sliding_attention", "full_attention"] * 11),
        ("NomicBertModel", "moe_every_n_layers", 2),
    ],
)
def test_what_llama_cpp_would_compute_wrongly_is_refused(name, key, value):
    config = {"architectures": [name], key: value}
    with pytest.raises(UnsupportedError, match=key):
        declare(registry.find(config), config, None)


@pytest.mark.parametrize(("name", "pooling"), [("Qwen3Model", MEAN), ("Qwen3ForCausalLM", None)])
def test_a_decoder_that_embeds_or_ranks_can_still_be_calibrated(name, pooling, tmp_path):
    live = encoders.model(name, hidden_size=64, intermediate_size=96)
    folder = encoders.save(live, tmp_path / "model", pooling=pooling)
    if not pooling:
        add_logit_score(folder, true_token_id=7, false_token_id=5)
    (text := tmp_path / "text.txt").write_text(encoders.TEXT * 20)
    path = tmp_path / "out.gguf"
    ggufsmith.convert(folder, path, outtype="q4_0", calibration=text, calibration_tokens=128, threads=1)
    assert gguf.GGUFReader(path).fields["qwen3.pooling_type"].contents() == (1 if pooling else 4)
