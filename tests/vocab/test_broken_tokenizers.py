"""A broken tokenizer is refused by the name of its file, and no damage raises anything but our errors."""

import contextlib
import json
import random

import pytest
from tokenizers import processors

from ggufsmith.archs import registry
from ggufsmith.base.context import Context
from ggufsmith.errors import GgufsmithError
from ggufsmith.gguf_io.header import encode_header
from ggufsmith.source.files import MemoryFiles
from ggufsmith.vocab.build import vocabulary_metadata
from ggufsmith.vocab.export import tokenizer_files
from support.publishers import QWEN2
from support.vocabularies import Converted, bpe, byte_level, sentencepiece_model, split

SIZE = bpe().get_vocab_size()
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


def changed(*path, to):
    content = node = json.loads(bpe().to_str())
    for key in path[:-1]:
        node = node[key]
    node[path[-1]] = to
    return {"tokenizer.json": content}


def beside(name, content):
    return {"tokenizer.json": bpe(), name: content}


def settings(**values):
    return beside("tokenizer_config.json", values)


def of_class(name, files):
    return {"tokenizer_config.json": {"tokenizer_class": name}, **files}


BROKEN = {
    "no tokenizer": ({}, "no tokenizer.*tokenizer.json"),
    "cut short": ({"tokenizer.json": bpe().to_str()[:999]}, "tokenizer.json.*JSON"),
    "empty": ({"tokenizer.json": ""}, "tokenizer.json.*JSON"),
    "a pointer": ({"tokenizer.json": POINTER}, "tokenizer.json.*git-lfs"),
    "no model": ({"tokenizer.json": {}}, "tokenizer.json has no model"),
    "WordPiece": (changed("model", "type", to="WordPiece"), "tokenizer.json.*WordPiece"),
    "a word suffix": (changed("model", "end_of_word_suffix", to="</w>"), "end_of_word_suffix"),
    "a shared id": (changed("model", "vocab", "new", to=5), "share the id 5"),
    "a negative id": (changed("model", "vocab", "a", to=-1), "id of token 'a'"),
    "a huge id": (changed("model", "vocab", "a", to=10**12), "does not fit the model"),
    "half a character": (changed("model", "vocab", "\ud800", to=SIZE), "not valid Unicode"),
    "a foreign merge": (changed("model", "merges", 0, to=["qq", "zz"]), "merge.*qq"),
    "no merges": (changed("model", "merges", to=None), "no list of merges"),
    "an added token without a row": (changed("added_tokens", 0, "id", to=1024), "resize_token_embeddings"),
    "an added token on another's id": (changed("added_tokens", 0, "id", to=5), "gives the id 5"),
    "another tokenizer's settings": (
        settings(added_tokens_decoder={5: {"content": "<x>"}}),
        "tokenizer_config.json gives the id 5",
    ),
    "settings not JSON": (beside("tokenizer_config.json", "{,}"), "tokenizer_config.json.*JSON"),
    "settings a list": (beside("tokenizer_config.json", []), "tokenizer_config.json must hold"),
    "eos a number": (settings(eos_token=2), "eos_token"),
    "a flag as text": (settings(add_bos_token="false"), "add_bos_token.*true or false"),
    "a template a number": (settings(chat_template=3), "chat_template"),
    "stops not JSON": (beside("generation_config.json", "{"), "generation_config.json.*JSON"),
    "a stop as text": (
        beside("generation_config.json", {"eos_token_id": "</s>"}),
        "generation_config.json: eos_token_id",
    ),
    "no merges.txt": ({"vocab.json": {"a": 0}}, "no merges.txt"),
    "an empty merges.txt": (
        of_class("GPT2Tokenizer", {"vocab.json": {"a": 0, "aa": 1}, "merges.txt": ""}),
        "merges.txt",
    ),
    "an unknown class": (of_class("Own", {"vocab.json": {"a": 0}, "merges.txt": ""}), "--pre-tokenizer"),
    "tiktoken of an unknown class": (
        of_class("Own", {"tiktoken.model": "YQ== 0\n"}),
        "'Own'.*--pre-tokenizer",
    ),
    "tiktoken damaged": (
        of_class("TikTokenTokenizer", {"tiktoken.model": "YQ== 0\nYg"}),
        "tiktoken.model is no",
    ),
    "tiktoken absent": (of_class("TiktokenTokenizerWrapper", {}), "cl100k_base.tiktoken"),
    "tekken damaged": ({"tekken.json": {"config": {}}}, "tekken.json is damaged"),
    "SentencePiece cut short": (
        {"tokenizer.model": sentencepiece_model()[:2000]},
        "tokenizer.model.*cut short",
    ),
    "SentencePiece a pointer": ({"tokenizer.model": POINTER}, "tokenizer.model.*git-lfs"),
}


@pytest.mark.parametrize("case", BROKEN)
def test_refused(case, tmp_path):
    files, message = BROKEN[case]
    with pytest.raises(GgufsmithError, match=message):
        Converted(tmp_path, files)
    assert not list(tmp_path.glob("*.gguf*"))


@pytest.mark.parametrize(
    "files",
    [{"tokenizer.json": bpe()}, {"tokenizer.model": sentencepiece_model()}],
    ids=["BPE", "SentencePiece"],
)
def test_a_vocabulary_larger_than_the_embedding_is_refused(files, tmp_path):
    with pytest.raises(GgufsmithError, match=r"does not fit the model.*300 rows"):
        Converted(tmp_path, files, rows=300)


def build(files):
    metadata = vocabulary_metadata(
        MemoryFiles(files), {}, vocab_size=800, family=next(registry.named("llama")).tokenizer, ctx=Context()
    )
    encode_header(metadata, [])
    return metadata


def places(node):
    """Every container in `node` with each of its keys, but only two in a long one."""
    keys = list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else []
    for key in keys[: 2 if len(keys) > 20 else None]:
        yield node, key
        yield from places(node[key])


_ODD_VALUES = (None, True, -1, 2**70, 0.5, "", "\udc00", [], [[]], {}, {"type": "Sequence"})


def test_any_value_in_any_place_converts_or_is_refused():
    tokenizer = bpe(split(QWEN2), byte_level())
    tokenizer.post_processor = processors.TemplateProcessing(
        "<|im_end|> $A", special_tokens=[("<|im_end|>", SIZE - 1)]
    )
    contents = {
        "tokenizer.json": json.loads(tokenizer.to_str()),
        "tokenizer_config.json": {
            "added_tokens_decoder": {str(SIZE): {"content": "<x>", "special": True}},
            "eos_token": {"content": "<x>"},
            "extra_special_tokens": ["<y>"],
            "chat_template": [{"name": "default", "template": "T"}],
            "tokenizer_class": "X",
        },
        "generation_config.json": {"eos_token_id": [1, 2]},
    }
    files = {name: json.dumps(content).encode() for name, content in contents.items()}
    assert build(files)
    for name, content in contents.items():
        for node, key in list(places(content)):
            original = node[key]
            for node[key] in _ODD_VALUES:
                with contextlib.suppress(GgufsmithError):
                    build(files | {name: json.dumps(content).encode()})
            node[key] = original


def test_damaged_sentencepiece_models_convert_or_are_refused():
    generator, model = random.Random(3), sentencepiece_model()
    assert build({"tokenizer.model": model})
    for _ in range(150):
        damaged = bytearray(model)
        damaged[generator.choice([generator.randrange(len(model)), -generator.randrange(1, 120)])] = (
            generator.randrange(256)
        )
        with contextlib.suppress(GgufsmithError):
            build({"tokenizer.model": bytes(damaged)})


@pytest.mark.parametrize(
    "files",
    [{"tokenizer.json": bpe().to_str().encode()}, {"tokenizer.model": sentencepiece_model()}],
    ids=["BPE", "SentencePiece"],
)
def test_damaged_metadata_is_restored_or_refused(files):
    metadata = build(files)
    assert tokenizer_files(metadata, Context())
    for key, value in metadata.items():
        for odd in (0, 10**6, 0.5, "", ["a"], [], *([value[:5]] if hasattr(value, "__len__") else [])):
            with contextlib.suppress(GgufsmithError):
                tokenizer_files(metadata | {key: odd}, Context())
