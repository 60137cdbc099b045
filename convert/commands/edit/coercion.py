"""Turns a value as a user gives it into one of the type that its key must have."""

import contextlib
import json
import math
import re
from typing import Any

import numpy as np

from ggufsmith.gguf_io.header import MetaValue, type_name
from ggufsmith.gguf_io.header.values import DTYPES, TEXT_ERRORS, brief

SCALAR_TYPES = ("str", *DTYPES)

# llama.cpp refuses a file in which one of these keys has another type. The first match counts.
_KNOWN_TYPES = (
    (r"tokenizer\.ggml\.\w+_token_id", "u32"),
    (r"tokenizer\.ggml\.(add_\w+|remove_extra_whitespaces)", "bool"),
    (r"tokenizer\.ggml\.(model|pre)|tokenizer\.chat_template(\..+)?", "str"),
    (r"tokenizer\.ggml\.(tokens|merges)|tokenizer\.chat_templates|general\.(tags|languages)", "str[]"),
    (r"tokenizer\.ggml\.(token_type|eos_token_ids)", "i32[]"),
    (r"tokenizer\.ggml\.scores", "f32[]"),
    (r"general\.(file_type|quantization_version|(base_model|dataset)\.count)", "u32"),
    (r"general\.sampling\.(top_k|penalty_last_n|mirostat)", "i32"),
    (r"general\.sampling\.(top_p|min_p|temp|penalty_repeat|xtc_\w+|mirostat_\w+)", "f32"),
    (r"general\.(name|basename|finetune|version|author|description|license|size_label|url)", "str"),
    (r"[^.]+\.rope\.scaling\.type", "str"),
    (r"[^.]+\.rope\.(freq_base|scaling\.(factor|attn_factor|yarn_\w+))", "f32"),
    (r"[^.]+\.attention\.layer_norm_(rms_)?epsilon", "f32"),
    (r"[^.]+\.(context_length|rope\.scaling\.original_context_length|attention\.sliding_window)", "u32"),
)
_TRUTHS = {"true": True, "false": False, "1": True, "0": False}


def required_type(key: str) -> str | None:
    return next((type for pattern, type in _KNOWN_TYPES if re.fullmatch(pattern, key)), None)


def with_width(stated: str, own: str | None, value: Any) -> str:
    """llama-quantize's `int` and `float` have no width: they take the key's own, or one that fits."""
    kinds = {"int": "iu", "float": "f"}.get(stated)
    if kinds is None:
        return stated
    if own in DTYPES and DTYPES[own].kind in kinds:
        return own
    if stated == "float":
        return "f32"
    for type in ("u32", "i32", "u64"):
        with contextlib.suppress(ValueError):
            _scalar(value, type)
            return type
    return "i64"


def natural_type(value: Any) -> str:
    """The type that a Python value gets under a new key."""
    if isinstance(value, list | tuple):
        kinds = {natural_type(item) for item in value}
        return (
            "f32" if "f32" in kinds else "i32" if kinds & {"u32", "i32"} else min(kinds or {"str"})
        ) + "[]"
    if type(value) is int and value < 0:
        return "i32"
    try:
        return type_name(value)
    except TypeError as error:
        raise ValueError(error) from None


def coerced(value: Any, type: str) -> MetaValue:
    """Text is parsed, an array's as JSON. Raises ValueError rather than lose any of the value."""
    element = type.removesuffix("[]")
    if element not in SCALAR_TYPES:
        raise ValueError(f"{type!r} is no type: use one of {', '.join(SCALAR_TYPES)}, with [] for an array")
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if element == type:
        scalar: MetaValue = _scalar(value, type)
        return scalar if type in ("str", "bool", "u32", "f32") else DTYPES[type].type(scalar)
    items = [_scalar(item, element) for item in _items(value)]
    return items if element == "str" else np.array(items, DTYPES[element])


def _items(value: Any) -> list[Any]:
    try:
        items = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        items = None
    if not isinstance(items, list | tuple):
        raise ValueError(f'{brief(value)} is not a list: write one in JSON, like ["a", "b"] or [1, 2]')
    return list(items)


def _scalar(value: Any, type: str) -> Any:
    try:
        if type == "str":
            str.encode(value, "utf-8", TEXT_ERRORS)
            return value
        if type == "bool":
            return _TRUTHS[str(value).strip().lower()]
        if not isinstance(value, bool):
            return _real(value, type) if DTYPES[type].kind == "f" else _integer(value, type)
    except (TypeError, ValueError, KeyError, OverflowError):
        pass
    raise ValueError(f"{brief(value)} is not {_described(type)}")


def _real(value: Any, type: str) -> float:
    number = float(value)
    if not math.isfinite(number) or abs(number) > float(np.finfo(DTYPES[type]).max):
        raise ValueError
    return number


def _integer(value: Any, type: str) -> int:
    number = int(value)
    limits = np.iinfo(DTYPES[type])
    if not limits.min <= number <= limits.max or (not isinstance(value, str) and number != value):
        raise ValueError
    return number


def _described(type: str) -> str:
    if type in ("str", "bool"):
        return "text" if type == "str" else "true or false"
    if DTYPES[type].kind == "f":
        return f"a finite number of the type {type}"
    limits = np.iinfo(DTYPES[type])
    return f"a whole number from {limits.min} to {limits.max} ({type})"
