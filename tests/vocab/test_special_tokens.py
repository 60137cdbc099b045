"""Added and special tokens, stop tokens and chat templates, as fine-tunes leave them."""

import json

import pytest
from tokenizers import AddedToken, Tokenizer, processors
from transformers import AutoTokenizer

from ggufsmith.archs import registry
from ggufsmith.base.context import Context
from ggufsmith.source.files import FolderFiles
from ggufsmith.vocab.build import vocabulary_metadata
from ggufsmith.vocab.stops import llama_cpp_stop_ids
from support.publishers import CL100K
from support.vocabularies import TEXT, Converted, bpe, byte_level, sentencepiece_model, split, write

SIZE = bpe().get_vocab_size()
END = bpe().token_to_id("<|im_end|>")
BACKEND = {"tokenizer_class": "PreTrainedTokenizerFast"}


def with_specials(*texts):
    tokenizer = bpe()
    tokenizer.add_special_tokens(list(texts))
    return tokenizer


def test_added_tokens_and_a_padded_embedding(tmp_path):
    tokenizer = with_specials("<turn>")
    tokenizer.add_tokens(["<think>", "two words", "🚀", "   ", "<|unmarked|>", "é▁x"])
    converted = Converted(tmp_path, {"tokenizer.json": tokenizer}, rows=SIZE + 20)
    text = f"<turn><think>{TEXT} in two words<|unmarked|>é▁x"
    assert converted.ids(text) == tokenizer.encode(text).ids
    assert (len(converted.tokens), converted.notes) == (SIZE + 20, "")
    types = [
        converted.type_of(token) for token in ("<turn>", "<|unmarked|>", "<think>", "a", converted.tokens[-1])
    ]
    assert types == ["CONTROL", "CONTROL", "USER_DEFINED", "NORMAL", "UNUSED"]


NAMED_ELSEWHERE = {
    "extra_special_tokens as a list": {
        "tokenizer_config.json": {**BACKEND, "extra_special_tokens": ["<a>", "<b>"]}
    },
    "extra_special_tokens by name": {
        "tokenizer_config.json": {**BACKEND, "extra_special_tokens": {"a_token": "<a>", "b_token": "<b>"}}
    },
    "additional_special_tokens": {
        "tokenizer_config.json": {**BACKEND, "additional_special_tokens": ["<a>", "<b>"]}
    },
    "added_tokens_decoder": {
        "tokenizer_config.json": {
            **BACKEND,
            "added_tokens_decoder": {SIZE: {"content": "<a>"}, SIZE + 1: {"content": "<b>"}},
        }
    },
    "special_tokens_map.json": {
        "tokenizer_config.json": BACKEND,
        "special_tokens_map.json": {"eos_token": {"content": "<a>"}, "pad_token": "<b>"},
    },
}


@pytest.mark.parametrize("case", NAMED_ELSEWHERE)
def test_tokens_that_only_the_settings_name_get_transformers_ids(case, tmp_path):
    converted = Converted(tmp_path, {"tokenizer.json": bpe(), **NAMED_ELSEWHERE[case]})
    reference = AutoTokenizer.from_pretrained(converted.folder)
    assert converted.ids("x<b> y<a>") == reference.encode("x<b> y<a>")


@pytest.mark.parametrize("gap", [0, 5])
def test_ids_that_the_library_would_renumber_are_noted(gap, tmp_path):
    content = json.loads(with_specials("<late>").to_str())
    content["added_tokens"][-1]["id"] += gap
    converted = Converted(tmp_path, {"tokenizer.json": content})
    assert converted.ids("<late>") == [SIZE + gap]
    assert Tokenizer.from_str(json.dumps(content)).token_to_id("<late>") == SIZE
    assert ("<late>" in converted.notes) == bool(gap)


def test_a_placeholder_beyond_the_embedding_is_left_out(tmp_path):
    converted = Converted(tmp_path, {"tokenizer.json": with_specials("<image_soft_token>")}, rows=SIZE)
    assert len(converted.tokens) == SIZE
    assert "<image_soft_token>" in converted.notes


def test_a_tokenizer_far_smaller_than_the_embedding_is_noted(tmp_path):
    assert "own tokenizer" in Converted(tmp_path, {"tokenizer.json": bpe()}, rows=6000).notes


def test_a_token_that_strips_spaces_is_noted(tmp_path):
    assert (
        "<strip>"
        in Converted(tmp_path, {"tokenizer.json": with_specials(AddedToken("<strip>", rstrip=True))}).notes
    )


def test_the_tokenizers_word_beats_a_stale_config(tmp_path):
    settings = {"bos_token": {"content": "<|im_start|>"}, "eos_token": "<|im_end|>", "pad_token": None}
    files = {
        "tokenizer.json": bpe(),
        "tokenizer_config.json": settings,
        "generation_config.json": {"eos_token_id": END},
    }
    converted = Converted(tmp_path, files, config={"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": -1})
    assert [converted[f"{role}_token_id"] for role in ("bos", "eos", "padding")] == [END - 1, END, None]
    assert converted.stops() == {"<|im_end|>", "<|endoftext|>"}


def framed(single):
    tokenizer = bpe(split(CL100K), byte_level(), ignore_merges=True)
    ids = [(token, tokenizer.token_to_id(token)) for token in ("<|im_start|>", "<|im_end|>")]
    steps = [processors.TemplateProcessing(single, special_tokens=ids)] if single else []
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), *steps])
    return tokenizer


@pytest.mark.parametrize("single", [None, "$A", "<|im_start|> $A", "<|im_start|> $A <|im_end|>"])
@pytest.mark.parametrize("stated", [{}, {"add_bos_token": True}, {"add_bos_token": False}], ids=str)
def test_llama_cpp_frames_a_text_as_transformers_does(single, stated, tmp_path):
    settings = {**BACKEND, "bos_token": "<|im_start|>", "eos_token": "<|im_end|>", **stated}
    converted = Converted(tmp_path, {"tokenizer.json": framed(single), "tokenizer_config.json": settings})
    assert converted.framed_ids("a fox") == AutoTokenizer.from_pretrained(converted.folder).encode("a fox")


def test_deepseeks_setting_against_its_post_processor_is_noted_with_the_remedy(tmp_path):
    settings = {"tokenizer_class": "LlamaTokenizerFast", "bos_token": "<|im_start|>", "add_bos_token": True}
    converted = Converted(tmp_path, {"tokenizer.json": framed(None), "tokenizer_config.json": settings})
    assert converted["add_bos_token"] is False
    assert "--set tokenizer.ggml.add_bos_token=true" in converted.notes


def test_two_leading_tokens_are_noted(tmp_path):
    converted = Converted(tmp_path, {"tokenizer.json": framed("<|im_start|> <|im_end|> $A")})
    assert converted["add_bos_token"] is False
    assert "only one token" in converted.notes


OWN = [f"<stop{index}>" for index in range(8)]
# The further tokens of the vocabulary, those that must stop llama.cpp, and those that cannot.
STOPS = {
    "two": (OWN, OWN[:2], []),
    "six": (OWN, OWN[:6], []),
    "seven": (OWN, OWN[:6], OWN[6:7]),
    "known by their text": ([*OWN, "<|eot_id|>", "<|eom_id|>"], ["<|eom_id|>", "<|eot_id|>", *OWN[:5]], []),
    "infilling keeps its keys": ([*OWN, "<|fim_prefix|>", "<|fim_pad|>"], OWN[:3], OWN[3:4]),
    "harmony": (["<|return|>", "<|call|>", "<|end|>"], ["<|return|>", "<|call|>"], ["<|end|>"]),
}


@pytest.mark.parametrize("case", STOPS)
@pytest.mark.parametrize("place", ["config.json", "generation_config.json"])
def test_every_stop_token_stops_llama_cpp_or_is_reported(case, place, tmp_path):
    specials, carried, lost = STOPS[case]
    tokenizer = with_specials(*specials)
    stated = {"eos_token_id": [tokenizer.token_to_id(token) for token in carried + lost]}
    files = {
        "tokenizer.json": tokenizer,
        "generation_config.json": None if place == "config.json" else stated,
    }
    converted = Converted(tmp_path, files, config=stated if place == "config.json" else {})
    stops = converted.stops()
    assert stops & {*OWN, *carried, *lost} == set(carried)
    assert stops == {converted.tokens[number] for number in llama_cpp_stop_ids(converted.metadata)}
    assert [token for token in carried + lost if token in converted.notes] == lost


def test_sentencepiece_stops_on_its_own_and_on_the_listed_token(tmp_path):
    files = {
        "tokenizer.model": sentencepiece_model(control_symbols="<turn>"),
        "generation_config.json": {"eos_token_id": [3, 2]},
    }
    assert Converted(tmp_path, files).stops() == {"<turn>", "</s>"}


@pytest.mark.parametrize(("stated", "words"), [([END, 5000], "5000"), ([END, 40], "ordinary text")])
def test_a_doubtful_stop_token_is_noted(stated, words, tmp_path):
    assert words in Converted(tmp_path, {"tokenizer.json": bpe()}, config={"eos_token_id": stated}).notes


@pytest.mark.parametrize("stated", [[END], [END, SIZE, SIZE + 1]])
def test_several_stop_tokens_are_listed_for_ollama(stated, tmp_path):
    files = FolderFiles(write(tmp_path, {"tokenizer.json": with_specials("<a>", "<b>")}))
    family = next(registry.named("llama")).tokenizer
    metadata = vocabulary_metadata(
        files, {"eos_token_id": stated}, vocab_size=1024, family=family, ctx=Context()
    )
    listed = metadata.get("tokenizer.ggml.eos_token_ids")
    assert listed is None if len(stated) == 1 else (listed.tolist(), listed.dtype) == (stated, "int32")


def test_glm_ends_its_turn_at_the_next_role(tmp_path):
    tokenizer = with_specials("[gMASK]", "<|user|>", "<|observation|>")
    files = FolderFiles(write(tmp_path, {"tokenizer.json": tokenizer}))
    metadata = vocabulary_metadata(
        files,
        {"text_config": {"eos_token_id": END}},
        vocab_size=1024,
        family=next(registry.named("glm4moe")).tokenizer,
        ctx=Context(),
    )
    ids = [metadata[f"tokenizer.ggml.{role}_token_id"] for role in ("eos", "bos", "eot", "eom")]
    assert ids == [END, SIZE, SIZE + 1, SIZE + 2]


NAMED = [{"name": "default", "template": "D"}, {"name": "tool use", "template": "T"}]
SEVERAL = {"chat_template": "D", "chat_template.tool_use": "T", "chat_templates": ["tool_use"]}
TEMPLATES = {
    "none": ({"tokenizer_config.json": {"chat_template": None}}, {}),
    "in the config": ({"tokenizer_config.json": {"chat_template": "é\r\n"}}, {"chat_template": "é\r\n"}),
    "jinja alone": ({"chat_template.jinja": "\ufeffa\r\nb"}, {"chat_template": "a\nb"}),
    "jinja over null": (
        {"tokenizer_config.json": {"chat_template": None}, "chat_template.jinja": "J"},
        {"chat_template": "J"},
    ),
    "jinja over the config": (
        {"tokenizer_config.json": {"chat_template": "C"}, "chat_template.jinja": "J"},
        {"chat_template": "J"},
    ),
    "json": ({"chat_template.json": {"chat_template": "P"}}, {"chat_template": "P"}),
    "a list": ({"tokenizer_config.json": {"chat_template": NAMED}}, SEVERAL),
    "an object": ({"tokenizer_config.json": {"chat_template": {"default": "D", "tool_use": "T"}}}, SEVERAL),
    "a folder": ({"chat_template.jinja": "D", "additional_chat_templates/tool_use.jinja": "T"}, SEVERAL),
}


@pytest.mark.parametrize("case", TEMPLATES)
def test_chat_templates(case, tmp_path):
    files, expected = TEMPLATES[case]
    metadata = Converted(tmp_path, {"tokenizer.json": bpe(), **files}).metadata
    assert {
        key.removeprefix("tokenizer."): value for key, value in metadata.items() if "chat_" in key
    } == expected


def test_named_templates_with_no_default_are_noted(tmp_path):
    files = {"tokenizer.json": bpe(), "tokenizer_config.json": {"chat_template": NAMED[1:]}}
    assert "'default'" in Converted(tmp_path, files).notes


@pytest.mark.parametrize(("template", "words"), [("", "is empty"), ("a\0b", "NUL")])
def test_a_damaged_template_is_noted(template, words, tmp_path):
    assert words in Converted(tmp_path, {"tokenizer.json": bpe(), "chat_template.jinja": template}).notes
