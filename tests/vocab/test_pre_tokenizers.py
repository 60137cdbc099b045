"""Each publisher's pre-tokenizer, as its tokenizer.json has it, gives the same ids in llama.cpp."""

import json
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer, normalizers
from tokenizers.pre_tokenizers import Digits, Whitespace

from ggufsmith.archs import registry
from ggufsmith.base.context import Context
from ggufsmith.errors import UnsupportedError, UsageError
from ggufsmith.gguf_io.header import encode_header
from ggufsmith.source.files import MemoryFiles
from ggufsmith.vocab.build import vocabulary_metadata
from ggufsmith.vocab.pre_tokenizer_table import OTHER_NAMES, PRE_TOKENIZERS
from support import llama
from support.publishers import CL100K, DEEPSEEK_V3, KIMI, O200K, QWEN2, QWEN35, TEKKEN
from support.vocabularies import SAMPLES, TEXT, Converted, bpe, byte_level, split

_HAN_AND_HANGUL = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_DEEPSEEK_CODER = ("[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _HAN_AND_HANGUL)
_DEEPSEEK_V2 = next(each for each in PRE_TOKENIZERS if "deepseek-llm" in each.names).patterns[:-1]


def regexes(*patterns, **options):
    return bpe(*map(split, patterns), byte_level(), **options)


def kept_matches(pattern):
    return bpe(split(pattern, "removed", invert=True), byte_level())


def then_digits(patterns, **options):
    return bpe(*map(split, patterns), Digits(individual_digits=True), byte_level(), **options)


PUBLISHED = {
    "GPT-2, Granite, OLMoE": ("gpt-2", bpe),
    "SmolLM2": ("smollm", lambda: bpe(Digits(individual_digits=True), byte_level(use_regex=True))),
    "Llama 3, SmolLM3, GLM": ("llama-bpe", lambda: regexes(CL100K, ignore_merges=True)),
    "DBRX, OLMo 2, Phi-4": ("dbrx", lambda: kept_matches(CL100K)),
    "Qwen2, Qwen3, Hunyuan": ("qwen2", lambda: regexes(QWEN2)),
    "Qwen3.5": ("qwen35", lambda: regexes(QWEN35)),
    "gpt-oss": ("gpt-4o", lambda: regexes(O200K)),
    "MiniMax-M2": ("gpt-4o", lambda: kept_matches(O200K)),
    "Mistral": ("tekken", lambda: regexes(TEKKEN, ignore_merges=True)),
    "Kimi": ("kimi-k2", lambda: regexes(KIMI)),
    "DeepSeek-V3": ("deepseek-v3", lambda: regexes(*DEEPSEEK_V3)),
    "DeepSeek-V2": ("deepseek-llm", lambda: then_digits(_DEEPSEEK_V2, by_digit=True)),
    "DeepSeek-Coder": ("deepseek-coder", lambda: then_digits(_DEEPSEEK_CODER)),
    "Seed-Coder": (
        "seed-coder",
        lambda: regexes(QWEN2.replace(r"\p{N}|", r"\p{N}{1}|").replace(r"]+[\r\n]*", r"\r\n]+")),
    ),
    "contractions spelled out": (
        "qwen2",
        lambda: regexes(QWEN2.replace("(?i:'s|'t|'re|'ve|'m|'ll|'d)", "'(?i:[sdmt]|ll|ve|re)")),
    ),
}


@pytest.mark.parametrize("family", PUBLISHED)
def test_a_retrained_vocabulary_gives_the_same_ids(family, tmp_path):
    name, make = PUBLISHED[family]
    tokenizer = make()
    converted = Converted(tmp_path, {"tokenizer.json": tokenizer})
    assert converted["pre"] == name
    text = f"{TEXT}<|im_end|> and on"
    assert converted.ids(text) == tokenizer.encode(text).ids


@pytest.mark.parametrize("wrong", ["refact", "qwen2", "default"])
def test_the_override_is_written_and_a_wrong_name_shows_in_the_ids(wrong, tmp_path):
    converted = Converted(tmp_path, {"tokenizer.json": bpe()}, pre_tokenizer=wrong)
    assert converted["pre"] == wrong
    assert converted.ids() != bpe().encode(TEXT).ids


@pytest.mark.parametrize(
    ("repository", "name"),
    [
        ("ibm-granite/granite-3.1-1b-a400m-instruct", "gpt-2"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm"),
        ("openai-community/gpt2", "gpt-2"),
    ],
)
def test_real_tokenizers(repository, name, tmp_path):
    paths = {file: hf_hub_download(repository, file) for file in ("tokenizer.json", "tokenizer_config.json")}
    files = MemoryFiles({file: Path(path).read_bytes() for file, path in paths.items()})
    tokenizer = Tokenizer.from_file(paths["tokenizer.json"])
    ctx = Context()
    metadata = vocabulary_metadata(
        files,
        {},
        vocab_size=tokenizer.get_vocab_size(),
        family=next(registry.named("llama")).tokenizer,
        ctx=ctx,
    )
    assert (metadata["tokenizer.ggml.pre"], ctx.notes) == (name, [])
    text = f"{TEXT}\n{llama.TEXT}<|endoftext|>"
    assert llama.tokenize(bare_file(tmp_path, metadata), text) == tokenizer.encode(text).ids


def bare_file(tmp_path, metadata):
    path = tmp_path / "bare.gguf"
    path.write_bytes(encode_header({"general.architecture": "llama", **metadata}, []))
    return path


def metadata_for(tokenizer, architecture="llama"):
    files = MemoryFiles({"tokenizer.json": tokenizer.to_str().encode()})
    return vocabulary_metadata(
        files, {}, vocab_size=1024, family=next(registry.named(architecture)).tokenizer, ctx=Context()
    )


def test_llama_cpp_loads_every_name_and_equal_names_give_equal_ids(tmp_path):
    metadata = metadata_for(bpe())
    for names in (*(each.names for each in PRE_TOKENIZERS), *([name] for name in OTHER_NAMES)):
        results = [
            llama.tokenize(
                bare_file(tmp_path, metadata | {"tokenizer.ggml.pre": name}),
                "\n".join(SAMPLES[:3]),
                newer=name == "pixtral",
            )
            for name in names
        ]
        assert all(ids and ids == results[0] for ids in results), names


@pytest.mark.parametrize(
    ("architecture", "family", "name"),
    [
        ("minimax-m2", "MiniMax-M2", "minimax-m2"),
        ("hunyuan-moe", "Qwen2, Qwen3, Hunyuan", "hunyuan"),
        ("olmoe", "GPT-2, Granite, OLMoE", "olmo"),
        ("minimax-m2", "SmolLM2", "smollm"),
    ],
)
def test_a_family_keeps_its_usual_name_only_where_that_fits(architecture, family, name):
    assert metadata_for(PUBLISHED[family][1](), architecture)["tokenizer.ggml.pre"] == name


def with_word_that_no_merge_makes(pattern, ignore_merges):
    content = json.loads(regexes(pattern, ignore_merges=ignore_merges).to_str())
    content["added_tokens"] = []
    content["model"]["vocab"]["zyzzyva"] = len(content["model"]["vocab"])
    return Tokenizer.from_str(json.dumps(content))


@pytest.mark.parametrize("ignore_merges", [False, True])
def test_ignore_merges_steers_the_name(ignore_merges, tmp_path):
    tokenizer = with_word_that_no_merge_makes(CL100K, ignore_merges)
    ids = Converted(tmp_path, {"tokenizer.json": tokenizer}).ids("zyzzyva")
    assert ids == tokenizer.encode("zyzzyva").ids
    assert (len(ids) == 1) == ignore_merges


@pytest.mark.parametrize(("pattern", "ignore_merges"), [(O200K, True), (TEKKEN, False)])
def test_ignore_merges_with_no_fitting_name_is_reported_only_where_it_matters(
    pattern, ignore_merges, tmp_path
):
    harmless = Converted(tmp_path, {"tokenizer.json": regexes(pattern, ignore_merges=ignore_merges)})
    assert "ignore_merges" not in harmless.notes
    harmful = Converted(tmp_path, {"tokenizer.json": with_word_that_no_merge_makes(pattern, ignore_merges)})
    assert "'zyzzyva'" in harmful.notes


def normalised(normalizer):
    tokenizer = bpe()
    tokenizer.normalizer = normalizer
    return tokenizer


UNKNOWN = {
    "another regex": lambda: regexes(r"\w+|\W"),
    "two digits at a time": lambda: regexes(CL100K.replace("{1,3}", "{1,2}")),
    "matches removed": lambda: bpe(split(CL100K, "removed"), byte_level()),
    "a regex and ByteLevel's own": lambda: bpe(split(CL100K), byte_level(use_regex=True)),
    "no splitting": lambda: bpe(byte_level()),
    "a leading space": lambda: bpe(byte_level(use_regex=True, add_prefix_space=True)),
    "not byte-level": lambda: bpe(Whitespace()),
    "DeepSeek-V2's with tokens of several digits": lambda: then_digits(_DEEPSEEK_V2),
    "lower case": lambda: normalised(normalizers.Lowercase()),
    "NFKC": lambda: normalised(normalizers.Sequence([normalizers.NFC(), normalizers.NFKC()])),
}


@pytest.mark.parametrize("case", UNKNOWN)
def test_what_llama_cpp_would_split_otherwise_is_refused_unless_overridden(case, tmp_path):
    files = {"tokenizer.json": UNKNOWN[case]()}
    with pytest.raises(UnsupportedError, match=r"tokenizer\.json.*--pre-tokenizer"):
        Converted(tmp_path, files)
    assert Converted(tmp_path, files, pre_tokenizer="gpt-2")["pre"] == "gpt-2"


def test_nfc_is_accepted_with_a_note(tmp_path):
    converted = Converted(tmp_path, {"tokenizer.json": normalised(normalizers.NFC())})
    assert "NFC" in converted.notes
    assert converted["normalizer.nfc"] is True


def test_a_mistyped_override_is_refused_and_a_newer_one_noted(tmp_path):
    with pytest.raises(UsageError, match="llama-bpe"):
        Converted(tmp_path, {"tokenizer.json": bpe()}, pre_tokenizer="lama-bpe")
    assert "newer" in Converted(tmp_path, {"tokenizer.json": bpe()}, pre_tokenizer="tekken-num3").notes
