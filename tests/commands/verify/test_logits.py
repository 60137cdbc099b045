"""`verify --logits`, with the real llama.cpp."""

import pytest

import ggufsmith
from support import damage, tiny
from support.converted import converted, with_sentencepiece


def verdicts(result):
    return {check.name: check.ok for check in result.checks if check.name in ("token ids", "logits")}


@pytest.mark.parametrize(
    ("family", "outtype"), [("dbrx", "f32"), ("minimax_m2", "bf16"), ("qwen3_moe", "q8_0")]
)
def test_a_correct_file_passes(family, outtype):
    result = ggufsmith.verify(*converted(family, outtype), logits=True)
    assert result.problems == result.notes == ()
    assert verdicts(result) == {"token ids": True, "logits": True}


@pytest.mark.parametrize("prompt", ['print("the\\nmodel\\t")', "<|im_start|>the model<|im_end|>\n"])
def test_escapes_and_control_tokens_in_a_prompt_are_plain_text_to_both(prompt):
    assert ggufsmith.verify(*converted("qwen3_moe"), logits=True, prompt=prompt).problems == ()


@pytest.mark.parametrize("words", range(4))
def test_an_odd_vocabulary_size_passes_with_any_number_of_tokens(words):
    files = converted("llama", vocab_size=1027)
    assert ggufsmith.verify(*files, logits=True, prompt="the model" + " the" * words).problems == ()


def test_ids_are_compared_without_a_tokenizer_json(tmp_path):
    result = ggufsmith.verify(*with_sentencepiece(tmp_path), logits=True)
    assert result.problems == ()
    assert "tokens of the prompt" in result.checks[-2].summary and "no tokenizer.json" in result.notes[0]


def test_a_live_model_is_run_a_layer_at_a_time():
    path, _ = converted("qwen3_moe")
    result = ggufsmith.verify(path, tiny.model("qwen3_moe"), tokenizer=tiny.tokenizer(), logits=True)
    assert verdicts(result) == {"token ids": True, "logits": True}
    assert "a layer at a time" in result.notes[-1]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"qwen3moe.rope.freq_base": 100.0}, {"token ids": True, "logits": False}),
        ({"tokenizer.ggml.add_bos_token": True}, {"token ids": False, "logits": True}),
        ({"tokenizer.ggml.pre": "unheard-of"}, {"logits": False}),
    ],
)
def test_faults_show_in_the_engine(tmp_path, changes, expected):
    path, source = converted("qwen3_moe")
    result = ggufsmith.verify(damage.rewritten(path, tmp_path / "m.gguf", changes), source, logits=True)
    assert verdicts(result) == expected


@pytest.mark.parametrize("outtype", ["q2_k", "q4_0"])
def test_below_8_bits_the_files_own_weights_show_what_rounding_hides(tmp_path, outtype):
    path, source = converted("qwen3_moe", outtype, wide=True)
    *_, loose, tight = ggufsmith.verify(path, source, logits=True).checks
    assert loose.ok and "proves little" in loose.summary
    assert tight.ok and tight.name == "decoded logits"
    wrong = damage.rewritten(path, tmp_path / "m.gguf", {"qwen3moe.attention.layer_norm_rms_epsilon": 1.0})
    assert not ggufsmith.verify(wrong, source, logits=True).checks[-1].ok


def test_without_llama_cpp_it_says_how_to_get_it(monkeypatch, tmp_path):
    monkeypatch.delenv("GGUFSMITH_LLAMA_BIN", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ggufsmith.UnsupportedError, match="conda install"):
        ggufsmith.verify(*converted("qwen3_moe"), logits=True)


def test_a_file_that_llama_cpp_cannot_run_is_refused_at_once():
    with pytest.raises(ggufsmith.UnsupportedError, match="q8align"):
        ggufsmith.verify(converted("qwen3_moe", "q8align")[0], "never opened", logits=True)
