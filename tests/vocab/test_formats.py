"""Every form in which a vocabulary comes gives, in llama.cpp, the ids of its own library."""

import base64
import json

import pytest
import sentencepiece
import tiktoken
from tokenizers import AddedToken, Tokenizer, normalizers, pre_tokenizers
from tokenizers.models import BPE
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.tokenization_utils_base import generate_merges

from ggufsmith.errors import UnsupportedError, UsageError
from support.publishers import CL100K, KIMI, QWEN2, TEKKEN
from support.vocabularies import TEXT, Converted, bpe, byte_level, sentencepiece_model, split


def vocab_and_merges(tokenizer, newline="\n"):
    model = json.loads(tokenizer.to_str())["model"]
    lines = ["#version: 0.2", *map(" ".join, model["merges"]), ""]
    added = {token.content: number for number, token in tokenizer.get_added_tokens_decoder().items()}
    return {"vocab.json": model["vocab"], "merges.txt": newline.join(lines), "added_tokens.json": added}


@pytest.mark.parametrize(
    ("tokenizer_class", "steps", "newline"),
    [
        ("GPT2Tokenizer", (), "\n"),
        ("GPT2TokenizerFast", (), "\r\n"),
        ("Qwen2Tokenizer", (split(QWEN2), byte_level()), "\n"),
    ],
)
def test_vocab_json_and_merges_txt(tokenizer_class, steps, newline, tmp_path):
    tokenizer = bpe(*steps)
    settings = {"tokenizer_class": tokenizer_class, "eos_token": "<|im_end|>"}
    converted = Converted(
        tmp_path, {**vocab_and_merges(tokenizer, newline), "tokenizer_config.json": settings}
    )
    assert converted.ids(TEXT + "<|im_end|>") == tokenizer.encode(TEXT + "<|im_end|>").ids
    assert converted["eos_token_id"] == tokenizer.token_to_id("<|im_end|>")


def test_merges_as_texts_or_as_pairs_give_one_file(tmp_path):
    content = json.loads(bpe().to_str())
    as_pairs = Converted(tmp_path, {"tokenizer.json": content}).metadata
    content["model"]["merges"] = [" ".join(pair) for pair in content["model"]["merges"]]
    assert Converted(tmp_path, {"tokenizer.json": content}).metadata == as_pairs


def ranks():
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    vocab = bpe().get_vocab(with_added_tokens=False)
    return {
        bytes(map(byte_of.get, token)): rank
        for token, rank in sorted(vocab.items(), key=lambda item: item[1])
    }


def tiktoken_file():
    return "".join(f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ranks().items())


@pytest.mark.parametrize(
    ("tokenizer_class", "file", "pattern", "name", "built_in"),
    [
        ("TiktokenTokenizerWrapper", "cl100k_base.tiktoken", CL100K, "dbrx", {}),
        ("TikTokenTokenizer", "tiktoken.model", KIMI, "kimi-k2", {"<|reserved_token_{}|>": 2}),
        (
            "HYTokenizer",
            "hy.tiktoken",
            QWEN2,
            "hunyuan",
            {"<|bos|>": 2, "<|extra_0|>": 5, "<|extra_204|>": 209},
        ),
        ("ChatGLM4Tokenizer", "tokenizer.model", CL100K, "llama-bpe", {}),
    ],
)
def test_tiktoken(tokenizer_class, file, pattern, name, built_in, tmp_path):
    first = len(ranks())
    specials = {"[EOS]": first + 1} | {text.format(first + at): first + at for text, at in built_in.items()}
    settings = {
        "tokenizer_class": tokenizer_class,
        "auto_map": {"AutoTokenizer": [f"own.{tokenizer_class}", None]},
        "added_tokens_decoder": {first + 1: {"content": "[EOS]", "special": True}},
        "eos_token": "[EOS]",
    }
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    converted = Converted(
        tmp_path, {file: tiktoken_file(), "tokenizer_config.json": settings, "own.py": code}
    )
    encoding = tiktoken.Encoding("test", pat_str=pattern, mergeable_ranks=ranks(), special_tokens=specials)
    text = TEXT + " ".join(specials)
    assert converted["pre"] == name
    assert converted.ids(text) == encoding.encode(text, allowed_special="all")
    assert (converted["eos_token_id"], converted["add_bos_token"]) == (first + 1, False)
    assert not (tmp_path / "ran").exists()


def test_hunyuan_counts_its_tokens_and_normalises(tmp_path):
    lines = tiktoken_file().splitlines()
    lines.insert(300, lines[5])
    misnumbered = "".join(f"{line.split()[0]} {number}\n" for number, line in enumerate(lines))
    converted = Converted(
        tmp_path, {"hy.tiktoken": misnumbered, "tokenizer_config.json": {"tokenizer_class": "HYTokenizer"}}
    )
    encoding = tiktoken.Encoding("test", pat_str=QWEN2, mergeable_ranks=ranks(), special_tokens={})
    assert converted.ids(TEXT + "<|endoftext|>") == [*encoding.encode(TEXT), len(ranks())]
    assert "NFC" in converted.notes


def test_tekken_json(tmp_path):
    kept = dict(list(ranks().items())[:-20])
    tekken = {
        "config": {"pattern": TEKKEN, "default_num_special_tokens": 30, "default_vocab_size": 30 + len(kept)},
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(token).decode()} for token, rank in ranks().items()
        ],
    }
    converted = Converted(tmp_path, {"tekken.json": tekken})
    encoding = tiktoken.Encoding("test", pat_str=TEKKEN, mergeable_ranks=kept, special_tokens={})
    assert converted.ids("[INST]" + TEXT) == [3, *(rank + 30 for rank in encoding.encode(TEXT))]
    assert (converted.framed_ids("a")[0], converted["eos_token_id"]) == (1, 2)


def processor(model):
    return sentencepiece.SentencePieceProcessor(model_proto=model)


SENTENCEPIECE_OPTIONS = {
    "Llama, Mistral, Phi-3": {},
    "Gemma, ERNIE": {"add_dummy_prefix": False, "user_defined_symbols": "<start_of_turn>,\n,▁▁▁,7"},
    "other ids": {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3},
}


@pytest.mark.parametrize("style", SENTENCEPIECE_OPTIONS)
def test_sentencepiece(style, tmp_path):
    model = sentencepiece_model(**SENTENCEPIECE_OPTIONS[style])
    converted, reference = Converted(tmp_path, {"tokenizer.model": model}), processor(model)
    text = f"{TEXT}<start_of_turn>a 7"
    assert converted.ids(text) == reference.encode(text)
    assert converted.framed_ids("The fox") == reference.encode("The fox", add_bos=True)
    assert (converted["eos_token_id"], converted.notes) == (reference.eos_id(), "")
    assert converted["scores"][: len(reference)] == [
        reference.get_score(number) for number in range(len(reference))
    ]


def sentencepiece_style(style):
    """A tokenizer.json with the merges that transformers derives from a tokenizer.model."""
    reference = processor(sentencepiece_model())
    vocab = {reference.id_to_piece(number): number for number in range(len(reference))}
    merges = generate_merges(vocab, {piece: reference.get_score(number) for piece, number in vocab.items()})
    tokenizer = Tokenizer(BPE(vocab, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    marking = normalizers.Replace(" ", "▁")
    if style == "Llama 2":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), marking])
    elif style == "Gemma":
        tokenizer.normalizer, tokenizer.pre_tokenizer = (
            marking,
            pre_tokenizers.Split(" ", "merged_with_previous"),
        )
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=style, split=False)
    return tokenizer


@pytest.mark.parametrize("style", ["Llama 2", "Gemma", "first", "never"])
@pytest.mark.parametrize("model", [None, sentencepiece_model()], ids=["alone", "beside tokenizer.model"])
def test_a_tokenizer_json_in_sentencepieces_style(style, model, tmp_path):
    tokenizer = sentencepiece_style(style)
    converted = Converted(tmp_path, {"tokenizer.json": tokenizer, "tokenizer.model": model})
    text = TEXT if style == "first" else f"{TEXT}</s>The fox"
    assert converted["model"] == "llama"
    assert converted.ids(text) == tokenizer.encode(text).ids
    assert ("after special tokens" in converted.notes) == (style == "first")


@pytest.mark.parametrize("normalized", [False, True])
def test_an_added_token_that_takes_its_space_is_noted(normalized, tmp_path):
    tokenizer = sentencepiece_style("Llama 2")
    tokenizer.add_tokens([AddedToken("<tool>", normalized=normalized)])
    converted, text = Converted(tmp_path, {"tokenizer.json": tokenizer}), "a <tool> fox"
    assert (converted.ids(text) != tokenizer.encode(text).ids) == normalized
    assert ("<tool>" in converted.notes) == normalized


def test_a_leftover_tokenizer_model_does_not_count(tmp_path):
    leftover = sentencepiece_model(unk_id=3, pad_id=0)
    for tokenizer in (bpe(), sentencepiece_style("Llama 2")):
        converted = Converted(tmp_path, {"tokenizer.json": tokenizer, "tokenizer.model": leftover})
        assert converted.ids() == tokenizer.encode(TEXT).ids


def test_added_tokens_extend_and_rename_sentencepieces(tmp_path):
    model = sentencepiece_model(control_symbols="<unused0>")
    size = len(processor(model))
    added = {3: {"content": "<think>"}, size: {"content": "<|im_end|>", "special": True}}
    settings = {"added_tokens_decoder": added, "eos_token": "<|im_end|>", "add_bos_token": False}
    converted = Converted(tmp_path, {"tokenizer.model": model, "tokenizer_config.json": settings})
    assert converted.framed_ids("<think><|im_end|>") == [3, size]
    assert [converted.type_of(token) for token in ("<think>", "<|im_end|>", "<0x41>")] == [
        "USER_DEFINED",
        "CONTROL",
        "BYTE",
    ]


@pytest.mark.parametrize(
    ("options", "words"),
    [({"byte_fallback": False}, "byte fallback"), ({"normalization_rule_name": "nmt_nfkc"}, "normalises")],
)
def test_what_llama_cpp_lacks_of_sentencepiece_is_noted(options, words, tmp_path):
    assert words in Converted(tmp_path, {"tokenizer.model": sentencepiece_model(**options)}).notes


def test_a_unigram_model_is_refused_unless_forced(tmp_path):
    files = {"tokenizer.model": sentencepiece_model(model_type="unigram")}
    with pytest.raises(UnsupportedError, match="--pre-tokenizer default"):
        Converted(tmp_path, files)
    assert "ids will differ" in Converted(tmp_path, files, pre_tokenizer="default").notes


def test_sentencepiece_takes_no_pre_tokenizer(tmp_path):
    with pytest.raises(UsageError, match="SentencePiece"):
        Converted(tmp_path, {"tokenizer.model": sentencepiece_model()}, pre_tokenizer="qwen2")
