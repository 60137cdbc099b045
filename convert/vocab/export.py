"""The way back: a GGUF's vocabulary as the files that transformers reads."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ggufsmith.errors import SourceError, UnsupportedError
from ggufsmith.vocab.merges import checked_pairs, pairs_from_ranks
from ggufsmith.vocab.pre_tokenizers import pre_tokenizer_json, splitter_named
from ggufsmith.vocab.sentencepiece_model import TOKENIZER_MODEL, sentencepiece_bytes
from ggufsmith.vocab.stops import keyed_ids, stated_stop_ids
from ggufsmith.vocab.templates import template_files
from ggufsmith.vocab.tokenizer_config import GENERATION_CONFIG, TOKENIZER_CONFIG
from ggufsmith.vocab.tokenizer_json import TOKENIZER_JSON
from ggufsmith.vocab.vocabulary import (
    BYTE_LEVEL,
    PREFIX,
    ROLE_KEYS,
    SENTENCEPIECE,
    SPACE_MARK,
    TokenType,
    padding_text,
    quoted,
)

_ADDED_TYPES = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
_SENTENCEPIECE_ROLES = {"unk": 0, "bos": 1, "eos": 2}
# GLM's tokenizers set ignore_merges, though build 9222 does not under their names.
_GLM_SPLITTERS = ("glm4", "glm5", "chatglm-bpe")
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


@dataclass(frozen=True)
class _Tokens:
    """Without the padding at the end. Those from `own` up are only added tokens, as after a fine-tune."""

    texts: list[str]
    types: list[int]
    own: int
    roles: dict[str, int]


def tokenizer_files(metadata: Mapping[str, Any], notes: list[str]) -> dict[str, bytes]:
    """The tokenizer, its chat templates and generation_config.json, by file name."""
    model = str(metadata.get(PREFIX + "model"))
    if model not in (BYTE_LEVEL, SENTENCEPIECE):
        raise UnsupportedError(
            f"The file's vocabulary is of the kind {quoted([model])}. "
            "Only byte-level BPE and SentencePiece ones can be restored."
        )
    tokens = _tokens_of(metadata, model)
    files: dict[str, bytes] = {}
    config: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast"}
    if model == BYTE_LEVEL:
        tokenizer, starts_with_bos = _byte_level(metadata, tokens)
    else:
        adds_space = _flag(metadata, "add_space_prefix", True)
        scores = _scores_of(metadata, len(tokens.texts))
        tokenizer, starts_with_bos = _sentencepiece_style(tokens, scores, adds_space), True
        files |= _sentencepiece_file(tokens, scores, adds_space)
        config["add_prefix_space"] = adds_space

    adds = {
        "bos": "bos" in tokens.roles and _flag(metadata, "add_bos_token", starts_with_bos),
        "eos": "eos" in tokens.roles and _flag(metadata, "add_eos_token", False),
    }
    added = _added_tokens(tokens, marks_match=config.get("add_prefix_space") is False)
    tokenizer["added_tokens"] = [{"id": number, **entry} for number, entry in added.items()]
    tokenizer["post_processor"] = _post_processor(tokens, adds)
    config |= {f"{role}_token": tokens.texts[number] for role, number in tokens.roles.items()}
    config |= {f"add_{role}_token": value for role, value in adds.items()}
    config["clean_up_tokenization_spaces"] = _flag(metadata, "clean_spaces", False)
    config["model_input_names"] = ["input_ids", "attention_mask"]
    config["added_tokens_decoder"] = added

    files[TOKENIZER_JSON] = json.dumps({"version": "1.0", **tokenizer}, ensure_ascii=False).encode()
    files[TOKENIZER_CONFIG] = _readable(config)
    files[GENERATION_CONFIG] = _readable(_generation_config(metadata, tokens))
    notes.append(
        "GGUF does not record whether an added token strips the spaces beside it, nor the tokenizer's class. "
        "The restored tokenizer treats text as llama.cpp does."
    )
    return files | template_files(metadata)


def _readable(content: dict[str, Any]) -> bytes:
    return json.dumps(content, indent=2, ensure_ascii=False).encode() + b"\n"


def _flag(metadata: Mapping[str, Any], key: str, default: bool) -> bool:
    value = metadata.get(PREFIX + key)
    return bool(value) if isinstance(value, bool | np.bool_) else default


def _numbers(metadata: Mapping[str, Any], key: str, count: int, default: int) -> list[Any]:
    values = metadata.get(PREFIX + key)
    if values is None:
        return [default] * count
    if not isinstance(values, np.ndarray) or values.ndim != 1 or len(values) < count:
        raise SourceError(f"The file is damaged: {PREFIX}{key} does not hold a number for each token.")
    return list(values[:count].tolist())


def _scores_of(metadata: Mapping[str, Any], count: int) -> list[float]:
    return [float(score) for score in _numbers(metadata, "scores", count, 0)]


def _tokens_of(metadata: Mapping[str, Any], model: str) -> _Tokens:
    stored = metadata.get(PREFIX + "tokens")
    if not isinstance(stored, list) or not stored or not all(isinstance(text, str) for text in stored):
        raise SourceError(f"The file has no list of tokens under {PREFIX}tokens.")
    if len(set(stored)) != len(stored) or re.search("[\ud800-\udfff]", "".join(stored)):
        raise SourceError(f"The file is damaged: {PREFIX}tokens repeats a token, or is not UTF-8.")
    numbers = _numbers(metadata, "token_type", len(stored), TokenType.NORMAL)
    types = [
        int(kind) if TokenType.NORMAL <= kind <= TokenType.BYTE else TokenType.NORMAL for kind in numbers
    ]
    count = len(stored)
    while count > 1 and stored[count - 1] == padding_text(count - 1):
        count -= 1
    own = count
    while own > 1 and types[own - 1] in (TokenType.CONTROL, TokenType.USER_DEFINED):
        own -= 1

    keyed = keyed_ids(metadata, list(ROLE_KEYS.values()))
    roles = dict(_SENTENCEPIECE_ROLES) if model == SENTENCEPIECE else {}
    roles |= {role: keyed[key] for role, key in ROLE_KEYS.items() if key in keyed}
    # transformers would make a special token of ordinary text that a stale config gave a role.
    roles = {
        role: number
        for role, number in roles.items()
        if number < count and (types[number] in _ADDED_TYPES or re.fullmatch("<.+>", stored[number]))
    }
    texts = stored[:count]
    if model == SENTENCEPIECE:
        taken = set(texts)
        marked = (text.replace(" ", SPACE_MARK) for text in texts[:own])
        texts[:own] = [
            text if mark in taken else mark for text, mark in zip(texts[:own], marked, strict=True)
        ]
    return _Tokens(texts, types[:count], own, roles)


def _bpe(tokens: _Tokens, **settings: Any) -> dict[str, Any]:
    vocab = {text: number for number, text in enumerate(tokens.texts[: tokens.own])}
    return {"type": "BPE", **settings, "vocab": vocab}


def _byte_level(metadata: Mapping[str, Any], tokens: _Tokens) -> tuple[dict[str, Any], bool]:
    """The parts of tokenizer.json, and whether the engine starts with bos where the file does not say."""
    name = str(metadata.get(PREFIX + "pre", "default"))
    splitter = splitter_named("llama-bpe" if name in _GLM_SPLITTERS else name)
    if splitter is None:
        raise UnsupportedError(
            f"The file's pre-tokenizer, {quoted([name])}, has no known equivalent in tokenizer.json."
        )
    model = _bpe(tokens, ignore_merges=splitter.ignore_merges)
    stored = metadata.get(PREFIX + "merges", [])
    everything = {text: number for number, text in enumerate(tokens.texts)}
    pairs = checked_pairs(list(stored) if isinstance(stored, np.ndarray) else stored, everything, "The file")
    model["merges"] = list(pairs)
    if any(everything[left + right] >= tokens.own for left, right in model["merges"]):
        model["vocab"] = everything
    parts = {
        "normalizer": {"type": "NFC"} if _flag(metadata, "normalizer.nfc", False) else None,
        "pre_tokenizer": pre_tokenizer_json(splitter),
        "decoder": {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": True, "use_regex": True},
        "model": model,
    }
    return parts, splitter.ignore_merges and name not in _GLM_SPLITTERS


def _sentencepiece_style(tokens: _Tokens, scores: list[float], adds_space: bool) -> dict[str, Any]:
    unknown = tokens.roles.get("unk", tokens.own)
    model = _bpe(
        tokens,
        unk_token=tokens.texts[unknown] if unknown < tokens.own else None,
        fuse_unk=True,
        byte_fallback=True,
    )
    ordinary = [number for number in range(tokens.own) if tokens.types[number] == TokenType.NORMAL]
    ranked = (tokens.texts[number] for number in sorted(ordinary, key=lambda number: -scores[number]))
    model["merges"] = list(pairs_from_ranks(ranked, model["vocab"]))

    normalizers: list[dict[str, Any]] = [
        {"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK}
    ]
    decoders: list[dict[str, Any]] = [
        {"type": "Replace", "pattern": {"String": SPACE_MARK}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if adds_space:
        normalizers.insert(0, {"type": "Prepend", "prepend": SPACE_MARK})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": None,
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": model,
    }


def _sentencepiece_file(tokens: _Tokens, scores: list[float], adds_space: bool) -> dict[str, bytes]:
    """tokenizer.model keeps the scores, which tokenizer.json cannot. It needs an unknown piece."""
    roles = {role: number for role, number in tokens.roles.items() if number < tokens.own}
    if "unk" not in roles:
        return {}
    types = [TokenType.CONTROL if kind == TokenType.UNKNOWN else kind for kind in tokens.types[: tokens.own]]
    types[roles["unk"]] = TokenType.UNKNOWN
    texts = tokens.texts[: tokens.own]
    return {TOKENIZER_MODEL: sentencepiece_bytes(texts, scores[: tokens.own], types, roles, adds_space)}


def _added_tokens(tokens: _Tokens, marks_match: bool) -> dict[int, dict[str, Any]]:
    """`marks_match` says that normalising turns spaces into marks and does nothing else."""
    return {
        number: {
            "content": text,
            "single_word": False,
            "lstrip": False,
            "rstrip": False,
            "normalized": marks_match and kind == TokenType.USER_DEFINED and SPACE_MARK in text,
            "special": kind != TokenType.USER_DEFINED,
        }
        for number, (text, kind) in enumerate(zip(tokens.texts, tokens.types, strict=True))
        if kind in _ADDED_TYPES
    }


def _post_processor(tokens: _Tokens, adds: dict[str, bool]) -> dict[str, Any]:
    used = {role: tokens.texts[tokens.roles[role]] for role, wanted in adds.items() if wanted}

    def framed(sequence: str, type_id: int) -> list[dict[str, Any]]:
        ends = {role: [{"SpecialToken": {"id": text, "type_id": type_id}}] for role, text in used.items()}
        return [
            *ends.get("bos", []),
            {"Sequence": {"id": sequence, "type_id": type_id}},
            *ends.get("eos", []),
        ]

    return {
        "type": "TemplateProcessing",
        "single": framed("A", 0),
        "pair": framed("A", 0) + framed("B", 1),
        "special_tokens": {
            text: {"id": text, "ids": [tokens.roles[role]], "tokens": [text]} for role, text in used.items()
        },
    }


def _generation_config(metadata: Mapping[str, Any], tokens: _Tokens) -> dict[str, Any]:
    config: dict[str, Any] = {
        f"{role}_token_id": tokens.roles[role] for role in ("bos", "pad") if role in tokens.roles
    }
    if stops := stated_stop_ids(metadata):
        config["eos_token_id"] = stops if len(stops) > 1 else stops[0]
    for key, name in _SAMPLING.items():
        value = metadata.get(f"general.sampling.{key}")
        if isinstance(value, int | float | np.integer | np.floating) and math.isfinite(value):
            # The shortest decimal that gives the stored f32: 0.6, not 0.6000000238.
            config[name] = int(value) if key == "top_k" else float(str(np.float32(value)))
    # transformers takes these for a mistake unless sampling is on.
    if config.keys() & {"temperature", "top_k", "top_p", "min_p"} and config.get("temperature") != 0:
        config["do_sample"] = True
    return config
