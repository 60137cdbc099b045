"""A restored tokenizer gives llama.cpp's ids in transformers, and converts to the same vocabulary again."""

import json

import pytest
import sentencepiece
from tokenizers import normalizers, processors
from transformers import AutoTokenizer, GenerationConfig

from ggufsmith.base.context import Context
from ggufsmith.errors import UnsupportedError
from ggufsmith.gguf_io.header import read_header
from ggufsmith.vocab.export import tokenizer_files
from ggufsmith.vocab.pre_tokenizer_table import PRE_TOKENIZERS
from support.publishers import CL100K, QWEN2
from support.vocabularies import TEXT, Converted, bpe, byte_level, sentencepiece_model, split

SETTINGS = {
    "bos_token": "<|im_start|>",
    "eos_token": "<|im_end|>",
    "chat_template": [
        {"name": "default", "template": "{{ messages[0].content }}é"},
        {"name": "rag", "template": "R"},
    ],
}


def llama3():
    tokenizer = bpe(split(CL100K), byte_level(), ignore_merges=True)
    start = ("<|im_start|>", tokenizer.token_to_id("<|im_start|>"))
    tokenizer.post_processor = processors.TemplateProcessing("<|im_start|> $A", special_tokens=[start])
    return tokenizer


def qwen():
    tokenizer = bpe(split(QWEN2), byte_level())
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.add_tokens(["<think>", "two words"])
    return tokenizer


def with_a_gap():
    content = json.loads(bpe().to_str())
    content["added_tokens"][-1]["id"] += 7
    return content


SOURCES = {
    "Llama 3": lambda: {"tokenizer.json": llama3()},
    "Qwen": lambda: {"tokenizer.json": qwen()},
    "unused ids among the added": lambda: {"tokenizer.json": with_a_gap()},
    "Llama 2": lambda: {"tokenizer.model": sentencepiece_model()},
    "Gemma": lambda: {
        "tokenizer.model": sentencepiece_model(add_dummy_prefix=False, user_defined_symbols="<think>,▁▁▁")
    },
}


def restored(tmp_path, converted):
    return Converted(tmp_path / "again", tokenizer_files(read_header(converted.path).metadata, Context()))


@pytest.mark.parametrize("source", SOURCES)
def test_round_trip(source, tmp_path):
    first = Converted(tmp_path, {**SOURCES[source](), "tokenizer_config.json": SETTINGS})
    again = restored(tmp_path, first)
    for key in (
        "model",
        "pre",
        "tokens",
        "merges",
        "bos_token_id",
        "eos_token_id",
        "add_bos_token",
        "normalizer.nfc",
    ):
        assert again[key] == first[key], key
    # As in llama.cpp's converter, the unknown token turns into a control token once the settings list it.
    assert again["token_type"] == [3 if kind == 2 else kind for kind in first["token_type"]]
    assert again.stops() == first.stops()
    assert again.metadata["tokenizer.chat_template.rag"] == "R"

    tokenizer = AutoTokenizer.from_pretrained(again.folder)
    text = f"{TEXT}<|im_end|>in two words<think>a"
    assert tokenizer.encode(text, add_special_tokens=False) == first.ids(text) == again.ids(text)
    assert tokenizer.encode("a fox") == first.framed_ids("a fox")
    assert tokenizer.decode(tokenizer.encode(TEXT), skip_special_tokens=True) == TEXT
    assert tokenizer.apply_chat_template([{"role": "user", "content": "x"}], tokenize=False) == "xé"


@pytest.mark.parametrize("name", [each.names[0] for each in PRE_TOKENIZERS])
def test_each_pre_tokenizer_comes_back_as_itself(name, tmp_path):
    assert (
        restored(tmp_path, Converted(tmp_path, {"tokenizer.json": bpe()}, pre_tokenizer=name))["pre"] == name
    )


@pytest.mark.parametrize("source", ["Llama 2", "Gemma"])
def test_sentencepiece_loads_the_restored_model(source, tmp_path):
    files = SOURCES[source]()
    folder = restored(tmp_path, Converted(tmp_path, files)).folder
    original = sentencepiece.SentencePieceProcessor(model_proto=files["tokenizer.model"])
    copy = sentencepiece.SentencePieceProcessor(model_file=str(folder / "tokenizer.model"))
    assert copy.encode(TEXT, add_bos=True, add_eos=True) == original.encode(TEXT, add_bos=True, add_eos=True)


def test_stops_and_sampling_defaults_come_back(tmp_path):
    tokenizer = bpe()
    stops = [tokenizer.token_to_id(token) for token in ("<|im_end|>", "<|im_start|>", "<|endoftext|>")]
    stated = {"eos_token_id": stops, "temperature": 0.6, "top_k": 20}
    folder = restored(
        tmp_path, Converted(tmp_path, {"tokenizer.json": tokenizer, "generation_config.json": stated})
    ).folder
    generation = GenerationConfig.from_pretrained(folder)
    assert {key: getattr(generation, key) for key in stated} == stated


@pytest.mark.parametrize(("key", "value"), [("model", "bert"), ("pre", "falcon")])
def test_what_has_no_equivalent_is_refused(key, value, tmp_path):
    metadata = read_header(Converted(tmp_path, {"tokenizer.json": bpe()}).path).metadata
    with pytest.raises(UnsupportedError, match=value):
        tokenizer_files({**metadata, f"tokenizer.ggml.{key}": value}, Context())
