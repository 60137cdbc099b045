"""The tokens of a GGUF file, checked, as every kind of vocabulary needs them on the way back."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from gguf import TokenType

from ggufsmith.errors import SourceError
from ggufsmith.vocab.vocabulary import KEYS, ROLE_KEYS, SENTENCEPIECE, SPACE_MARK, padding_text

ADDED_TYPES = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
_SENTENCEPIECE_ROLES = {"unk": 0, "bos": 1, "eos": 2}


@dataclass(frozen=True)
class StoredTokens:
    """Without the padding at the end. Those from `own` up are only added tokens, as after a fine-tune."""

    texts: list[str]
    types: list[int]
    own: int
    roles: dict[str, int]


class Restored(NamedTuple):
    """What is particular to a kind of vocabulary in the files that transformers reads."""

    tokenizer_json: dict[str, Any]
    starts_with_bos: bool  # in llama.cpp, where the file does not say
    tokenizer_config: dict[str, Any]
    files: dict[str, bytes]


def stored_flag(metadata: Mapping[str, Any], key: str, default: bool) -> bool:
    value = metadata.get(key)
    return bool(value) if isinstance(value, bool | np.bool_) else default


def stored_numbers(metadata: Mapping[str, Any], key: str, count: int, default: int) -> list[Any]:
    values = metadata.get(key)
    if values is None:
        return [default] * count
    if not isinstance(values, np.ndarray) or values.ndim != 1 or len(values) < count:
        raise SourceError(f"The file is damaged: {key} does not hold a number for each token.")
    return list(values[:count].tolist())


def keyed_ids(metadata: Mapping[str, Any], keys: Sequence[str]) -> dict[str, int]:
    """Those of `keys` that hold the id of one of the file's tokens."""
    count = len(metadata.get(KEYS.LIST, ()))
    values = {key: metadata.get(key) for key in keys}
    return {
        key: int(value)
        for key, value in values.items()
        if isinstance(value, int | np.integer) and 0 <= value < count
    }


def stored_tokens(metadata: Mapping[str, Any], model: str) -> StoredTokens:
    stored = metadata.get(KEYS.LIST)
    if not isinstance(stored, list) or not stored or not all(isinstance(text, str) for text in stored):
        raise SourceError(f"The file has no list of tokens under {KEYS.LIST}.")
    if len(set(stored)) != len(stored) or re.search("[\ud800-\udfff]", "".join(stored)):
        raise SourceError(f"The file is damaged: {KEYS.LIST} repeats a token, or is not UTF-8.")
    numbers = stored_numbers(metadata, KEYS.TOKEN_TYPE, len(stored), TokenType.NORMAL)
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
        if number < count and (types[number] in ADDED_TYPES or re.fullmatch("<.+>", stored[number]))
    }
    texts = stored[:count]
    if model == SENTENCEPIECE:
        taken = set(texts)
        marked = (text.replace(" ", SPACE_MARK) for text in texts[:own])
        texts[:own] = [
            text if mark in taken else mark for text, mark in zip(texts[:own], marked, strict=True)
        ]
    return StoredTokens(texts, types[:count], own, roles)


def bpe_model(tokens: StoredTokens, **settings: Any) -> dict[str, Any]:
    vocab = {text: number for number, text in enumerate(tokens.texts[: tokens.own])}
    return {"type": "BPE", **settings, "vocab": vocab}
