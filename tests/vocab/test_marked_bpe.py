"""Gemma 4's kind of vocabulary, against the tokenizers library and both builds of llama.cpp."""

import json

import pytest
from gguf import TokenType
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

import ggufsmith
from support import llama, tiny, vocabularies

TEXTS = (llama.TEXT, "  two  spaces\n\nand lines\n", "naïve 漢字 🙂<|channel>the router<eos>")


def trained():
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    special = ["<pad>", "<eos>", "<bos>", "<unk>", "<|channel>"]
    trainer = trainers.BpeTrainer(vocab_size=160, special_tokens=special, show_progress=False)
    tokenizer.train_from_iterator([llama.TEXT, "\n\n"], trainer)
    spelled = json.loads(tokenizer.to_str())
    model = spelled["model"]
    model["vocab"] |= {f"<0x{byte:02X}>": len(model["vocab"]) + byte for byte in range(256)}
    model["byte_fallback"] = True
    return Tokenizer.from_str(json.dumps(spelled))


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    roles = {f"{role}_token": f"<{role}>" for role in ("pad", "eos", "bos", "unk")}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=trained(), **roles)
    live = tiny.model("gemma4_text", vocab_size=416, bos_token_id=2, eos_token_id=1)
    return ggufsmith.convert(
        live, tmp_path_factory.mktemp("gemma4") / "m.gguf", "f32", tokenizer=tokenizer
    ).path


@pytest.mark.parametrize("newer", [False, True])
def test_llama_cpp_gives_the_tokenizers_ids(path, newer):
    for text in TEXTS:
        assert llama.tokenize(path, text, newer=newer) == trained().encode(text).ids


def test_the_kind_is_gemma_4s_own_and_its_markup_shows(path):
    keys = vocabularies.metadata_of(path)
    assert keys["tokenizer.ggml.model"] == "gemma4"
    assert keys["tokenizer.ggml.token_type"][2:5] == [
        TokenType.CONTROL,
        TokenType.CONTROL,
        TokenType.USER_DEFINED,
    ]


def test_it_restores(path, tmp_path):
    restored = Tokenizer.from_file(str(ggufsmith.restore(path, tmp_path / "back").folder / "tokenizer.json"))
    for text in TEXTS:
        assert restored.encode(text).ids == [2, *trained().encode(text).ids]
        assert restored.decode(restored.encode(text).ids[1:], skip_special_tokens=False) == text
