"""Reads vocabularies that are ranked byte strings with no merge list: tiktoken's files and tekken.json."""

import binascii
from collections.abc import Iterable

from ggufsmith.errors import SourceError, UnsupportedError
from ggufsmith.vocab import pre_tokenizers
from ggufsmith.vocab.merges import pairs_from_ranks
from ggufsmith.vocab.tokenizer_config import Settings
from ggufsmith.vocab.vocabulary import BYTE_LEVEL, AddedToken, Vocabulary, checked_ids, note_nfc, quoted

TEKKEN_JSON = "tekken.json"
DBRX_CLASS = "TiktokenTokenizerWrapper"
_KIMI_CLASS = "TikTokenTokenizer"
_HUNYUAN_CLASS = "HYTokenizer"

# These classes come as code with the checkpoint. We never run it, and know each by its name.
_CLASS_PRE_TOKENIZERS = {
    DBRX_CLASS: "dbrx",
    _KIMI_CLASS: "kimi-k2",
    _HUNYUAN_CLASS: "hunyuan",
    "ChatGLM4Tokenizer": "llama-bpe",
}
_CL100K_SIZE = 100256
_CL100K_SPECIALS = {
    100257: "<|endoftext|>",
    100258: "<|fim_prefix|>",
    100259: "<|fim_middle|>",
    100260: "<|fim_suffix|>",
    100276: "<|endofprompt|>",
}
_KIMI_RESERVED = 256
_HUNYUAN_SPECIALS = ("<|endoftext|>", "<|startoftext|>", "<|bos|>", "<|eos|>", "<|pad|>")
_HUNYUAN_EXTRAS = 205
# What the first ids mean in a tekken.json from before the file listed them.
_EARLY_TEKKEN_SPECIALS = """
    <unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS]
    [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT]
    [/SYSTEM_PROMPT] [TOOL_CONTENT]
""".split()  # noqa: SIM905

# Byte-level BPE writes each byte as a visible character: itself if it is one, or else the next from U+0100.
_INVISIBLE_BYTES = (*range(0x21), *range(0x7F, 0xA1), 0xAD)
_STAND_INS = {byte: 0x100 + index for index, byte in enumerate(_INVISIBLE_BYTES)}


def looks_like_tiktoken(data: bytes) -> bool:
    words = data[:200].split(b"\n")[0].split()
    return len(words) == 2 and words[1].isdigit()


def read_tiktoken(settings: Settings, name: str) -> Vocabulary:
    origin = settings.files.describe(name)
    tokenizer_class = settings.tokenizer_class
    pre = settings.override or _CLASS_PRE_TOKENIZERS.get(tokenizer_class)
    if pre is None:
        raise UnsupportedError(
            f"{origin} does not say how text is split, and the tokenizer class {quoted([tokenizer_class])} "
            f"is none of {', '.join(_CLASS_PRE_TOKENIZERS)}. {pre_tokenizers.OVERRIDE_HINT}"
        )
    try:
        lines = (line.split() for line in (settings.files.text(name) or "").split("\n") if line.strip())
        rows = [(token, int(rank)) for token, rank in lines]
        if tokenizer_class == _HUNYUAN_CLASS:
            # Its code counts the distinct tokens, whatever rank the file states.
            rows = [(token, rank) for rank, token in enumerate(dict(rows))]
        vocabulary = _ranked(rows, origin, pre, settings)
    except ValueError as error:
        raise SourceError(
            f"{origin} is no tiktoken vocabulary: each line must be a token in base64 and its rank. "
            "Download it again."
        ) from error

    stated = settings.added_tokens()
    taken = {token.id for token in stated} | {token.text for token in stated}
    rows_in_model = settings.config.get("vocab_size")
    vocabulary.added = [
        AddedToken(number, text, True, origin)
        for number, text in _built_in_specials(tokenizer_class, len(vocabulary.ids)).items()
        if number not in taken
        and text not in taken
        and not (type(rows_in_model) is int and number >= rows_in_model)
    ]
    if tokenizer_class == _HUNYUAN_CLASS:
        note_nfc(vocabulary)
    pre_tokenizer = pre_tokenizers.pre_tokenizer_named(pre)
    if pre_tokenizer and not pre_tokenizer.ignore_merges:
        pre_tokenizers.note_unreachable(vocabulary, pre_tokenizer)
    return vocabulary


def _built_in_specials(tokenizer_class: str, first: int) -> dict[int, str]:
    if tokenizer_class == _KIMI_CLASS:
        return {number: f"<|reserved_token_{number}|>" for number in range(first, first + _KIMI_RESERVED)}
    if tokenizer_class == _HUNYUAN_CLASS:
        extras = (f"<|extra_{index}|>" for index in range(_HUNYUAN_EXTRAS))
        return dict(enumerate((*_HUNYUAN_SPECIALS, *extras), first))
    return _CL100K_SPECIALS if tokenizer_class == DBRX_CLASS and first == _CL100K_SIZE else {}


def read_tekken(settings: Settings) -> Vocabulary:
    origin = settings.files.describe(TEKKEN_JSON)
    tekken = settings.files.json_object(TEKKEN_JSON) or {}
    try:
        config = tekken["config"]
        reserved, size = config["default_num_special_tokens"], config["default_vocab_size"]
        if not 0 <= reserved <= min(size, 2**20):
            raise ValueError("the count of special tokens is out of range")
        rows = (
            (entry["token_bytes"], entry["rank"] + reserved) for entry in tekken["vocab"][: size - reserved]
        )
        vocabulary = _ranked(rows, origin, settings.override or "tekken", settings)
        listed = {entry["rank"]: str(entry["token_str"]) for entry in tekken.get("special_tokens") or ()}
        names = listed or dict(enumerate(_EARLY_TEKKEN_SPECIALS))
        vocabulary.added = [
            AddedToken(number, names.get(number, f"<SPECIAL_{number}>"), True, origin)
            for number in range(reserved)
        ]
        known = pre_tokenizers.matching([config["pattern"]])
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise SourceError(f"{origin} is damaged ({error!r:.100}). Download it again.") from error
    if settings.override is None:
        if not known:
            raise UnsupportedError(
                f"{origin}: llama.cpp has no pre-tokenizer known to split text by its pattern. "
                f"{pre_tokenizers.OVERRIDE_HINT}"
            )
        vocabulary.pre = known[0].names[0]
    numbers = {token.text: token.id for token in vocabulary.added}
    roles = {"unk": "<unk>", "bos": "<s>", "eos": "</s>", "pad": "<pad>"}
    vocabulary.roles = {role: numbers[text] for role, text in roles.items() if text in numbers}
    return vocabulary


def _ranked(rows: Iterable[tuple[str, int]], origin: str, pre: str, settings: Settings) -> Vocabulary:
    ids = {
        binascii.a2b_base64(token, strict_mode=True).decode("latin-1").translate(_STAND_INS): rank
        for token, rank in rows
    }
    checked_ids(ids, origin)
    merges = [f"{left} {right}" for left, right in pairs_from_ranks(sorted(ids, key=ids.__getitem__), ids)]
    return Vocabulary(BYTE_LEVEL, origin, ids, settings.ctx, pre, merges)
