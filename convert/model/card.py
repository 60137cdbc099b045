"""The `general.*` metadata: from the model card, the model's name, its sampling defaults and the user."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import yaml

from ggufsmith.base.context import Context
from ggufsmith.errors import GgufsmithError, SourceError, UsageError
from ggufsmith.source.files import Files, read_json
from ggufsmith.vocab.tokenizer_config import GENERATION_CONFIG

MAX_FRONT_MATTER = 1 << 20
_CARD = "README.md"
_FRONT_MATTER = re.compile(r"---[ \t]*\n(.*?)(?:^---[ \t]*$|\Z)", re.DOTALL | re.MULTILINE)
_SURROGATES = re.compile("[\ud800-\udfff]")

# Keys under `general.`, in the order of llama.cpp's converter.
_TEXTS = """
    name author version organization finetune basename description quantized_by size_label license
    license.name license.link url doi uuid repo_url source.url source.doi source.uuid source.repo_url
""".split()  # noqa: SIM905
_SOURCE_LISTS = {"base_models": "base_model", "datasets": "dataset"}
_SOURCE_FIELDS = "name author version organization description url doi uuid repo_url".split()  # noqa: SIM905
_NAME_PARTS = ("name", "organization", "basename", "finetune", "version", "size_label")
_HUB = "https://huggingface.co/"

# Where a card states each of them. For a text or a list of sources, the first key that is present counts.
_CARD_TEXTS = {
    **{
        key: (key, f"model_{key}")
        for key in ("name", "version", "organization", "description", "finetune", "size_label")
    },
    **{f"source.{key}": (key, f"model_{key}") for key in ("url", "doi", "uuid", "repo_url")},
    "author": ("author", "model_author", "model_creator"),
    "basename": ("basename", "model_basename", "model_type"),
    "license": ("license",),
    "license.name": ("license_name",),
    "license.link": ("license_link",),
}
_CARD_SOURCES = {
    "base_models": ("base_model", "base_models", "base_model_sources"),
    "datasets": ("datasets", "dataset", "dataset_sources"),
}
_CARD_LISTS = {"tags": ("tags", "pipeline_tag"), "languages": ("languages", "language")}
_SAMPLING: dict[str, type] = {
    "sequence": str,
    "top_k": int,
    "top_p": float,
    "min_p": float,
    "xtc_probability": float,
    "xtc_threshold": float,
    "temp": float,
    "penalty_last_n": int,
    "penalty_repeat": float,
    "mirostat": int,
    "mirostat_tau": float,
    "mirostat_eta": float,
}
_GENERATION_SPELLINGS = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}


def general_metadata(
    files: Files,
    *,
    name: str,
    hub_id: str | None,
    config: Mapping[str, Any],
    parameter_counts: tuple[int, int, int, int],
    model_name: str | None = None,
    overrides: Path | None = None,
    ctx: Context,
) -> dict[str, Any]:
    """`parameter_counts` is (total, shared, per expert, experts); all zero when no tensor is written."""
    # Only the repository's own name counts, so that a hub id and its download give the same file.
    name = _encodable(name) or (hub_id or "model").rpartition("/")[2]
    values = _sampling_defaults(files, ctx)
    for model_id in (name, *_former_name(config)):
        values |= _from_name(model_id, parameter_counts[0])
    values |= _from_card(_read_card(files, ctx), parameter_counts[0])
    if overrides is not None:
        values |= _read_overrides(Path(overrides), ctx)
    values["name"] = model_name or values.get("name") or name
    if not values.get("size_label") and parameter_counts[0] > 0:
        values["size_label"] = gguf.size_label(*parameter_counts)

    metadata: dict[str, Any] = {"type": "model"}
    metadata |= {key: values.get(key) for key in (*(f"sampling.{each}" for each in _SAMPLING), *_TEXTS)}
    for plural, singular in _SOURCE_LISTS.items():
        if values.get(plural) is not None:
            metadata[f"{singular}.count"] = len(values[plural])
            for index, source in enumerate(values[plural]):
                metadata |= {f"{singular}.{index}.{field}": source.get(field) for field in _SOURCE_FIELDS}
    metadata |= {key: values.get(key) or None for key in _CARD_LISTS}
    return {
        f"general.{key}": _encodable(value)
        for key, value in metadata.items()
        if value is not None and value != ""
    }


def _encodable(value: Any) -> Any:
    """A folder's name, or an escape in YAML or JSON, can hold what UTF-8 cannot."""
    if isinstance(value, list):
        return [_encodable(item) for item in value]
    if not isinstance(value, str):
        return value
    try:
        # Under an ASCII locale, Python hands over the bytes of a UTF-8 name as surrogates.
        return value.encode(errors="surrogateescape").decode(errors="replace")
    except UnicodeEncodeError:
        return _SURROGATES.sub("\ufffd", value)


def _read_card(files: Files, ctx: Context) -> dict[str, Any]:
    try:
        return _front_matter(files.text(_CARD) or "")
    except (GgufsmithError, ValueError) as error:
        cause = " ".join(str(error).split())[:200]
        ctx.note(f"The front matter of {files.describe(_CARD)} is left out, as it is unreadable: {cause}")
        return {}


def _front_matter(text: str) -> dict[str, Any]:
    match = _FRONT_MATTER.match(re.sub("\r\n?", "\n", text))
    if match is None:
        return {}
    if len(match[1]) > MAX_FRONT_MATTER:
        raise ValueError(f"it is longer than {MAX_FRONT_MATTER} characters")

    try:
        # This loader leaves every scalar a text: the language "no" and the version 1.10 stay as written.
        front = yaml.load(match[1].replace("\t", "  "), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError, OverflowError) as error:
        raise ValueError(str(error)) from error
    if not isinstance(front, dict | None):
        raise ValueError("it is not a list of keys and values")
    _check_spelled_out(front)
    return front or {}


def _check_spelled_out(front: object) -> None:
    """With aliases, a short text can stand for gigabytes."""
    pending, size = [front], 0
    while pending:
        node = pending.pop()
        if isinstance(node, dict | list | str):
            size += len(node)
        if size > MAX_FRONT_MATTER:
            raise ValueError(f"its aliases make it longer than {MAX_FRONT_MATTER} characters")
        if isinstance(node, dict | list):
            pending.extend(node.values() if isinstance(node, dict) else node)


def _texts_in(source: dict[str, Any]) -> dict[str, str]:
    return {key: value for key, value in source.items() if isinstance(value, str)}


def _from_card(card: dict[str, Any], parameters: int) -> dict[str, Any]:
    def items(key: str) -> list[Any]:
        value = card.get(key, "")
        return [
            item for item in (value if isinstance(value, list) else [value]) if item not in ("", "~", "null")
        ]

    def texts(key: str) -> list[str]:
        return [item for item in items(key) if isinstance(item, str)]

    values: dict[str, Any] = {
        key: [text for place in places for text in texts(place)] for key, places in _CARD_LISTS.items()
    }
    for key, places in _CARD_TEXTS.items():
        if stated := next(filter(None, map(texts, places)), None):
            values[key] = ",".join(stated)
    for key, places in _CARD_SOURCES.items():
        if place := next((place for place in places if place in card), None):
            values[key] = [_source(item, parameters) for item in items(place) if not isinstance(item, list)]
    return values


def _source(entry: str | dict[str, Any], parameters: int) -> Mapping[str, str | None]:
    """A base model or a data set, given as an object, an address or an id on the hub."""
    if isinstance(entry, dict):
        return _texts_in(entry)
    is_address = entry.startswith(("http://", "https://", "ssh://"))
    on_hub = re.fullmatch(r"https?://huggingface\.co/([^/]+/[^/]+)", entry)
    if is_address and not on_hub:
        return {"repo_url": entry}
    name, owner, _, _, version, _ = gguf.Metadata.get_model_id_components(
        on_hub[1] if on_hub else entry, parameters
    )
    address = entry if on_hub else owner and _HUB + entry
    return {"name": _titled(name), "organization": _titled(owner), "version": version, "repo_url": address}


def _former_name(config: Mapping[str, Any]) -> list[str]:
    """The id from which the model was loaded, unless that is a path or a bare commit hash."""
    former = config.get("_name_or_path")
    if not isinstance(former, str) or former.count("/") > 1 or not former.strip("./"):
        return []
    return [] if re.search(r"\\|^/|/$|[0-9a-f]{40}", former) else [former]


def _from_name(model_id: str, parameters: int) -> dict[str, str]:
    """`parameters`, unless 0, tells a size such as 8B from a context length such as 128k."""
    name, owner, *others = gguf.Metadata.get_model_id_components(model_id, parameters)
    parts = zip(_NAME_PARTS, (_titled(name), _titled(owner), *others), strict=True)
    return {key: value for key, value in parts if value}


def _titled(text: str | None) -> str:
    return str(gguf.Metadata.id_to_title(text or ""))  # type: ignore[no-untyped-call]


def _sampling_defaults(files: Files, ctx: Context) -> dict[str, Any]:
    generation = files.json_object(GENERATION_CONFIG) or {}
    values = {}
    for key, kind in _SAMPLING.items():
        spelling = key if key in generation else _GENERATION_SPELLINGS.get(key, key)
        if generation.get(spelling) is not None:
            values[f"sampling.{key}"] = typed = _sampling_value(generation[spelling], kind)
            if typed is None:
                ctx.note(
                    f"{spelling} in {files.describe(GENERATION_CONFIG)} is not a usable value: left out."
                )
    return values


def _sampling_value(value: object, kind: type) -> str | float | np.int32 | None:
    if kind is str:
        return value if isinstance(value, str) else None
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 2**31:
        return None
    if kind is float:
        return float(value)
    return np.int32(value) if value == math.floor(value) else None


def _read_overrides(path: Path, ctx: Context) -> dict[str, Any]:
    if not path.is_file():
        raise UsageError(f"The metadata file {path} does not exist. Check the path given to --metadata.")
    content = read_json(path)
    if not isinstance(content, dict):
        raise SourceError(f'{path} must hold a JSON object, such as {{"general.name": "My Model"}}.')
    values, problems = {}, []
    for full_key, value in content.items():
        key = full_key.removeprefix("general.") if full_key.startswith("general.") else ""
        wanted, values[key] = _override(key, value)
        if not wanted:
            ctx.note(
                f"{path}: {full_key!r:.100} is ignored, as --metadata cannot set it. `ggufsmith edit` can."
            )
        elif values[key] is None and value is not None:
            problems.append(f"{path}: {full_key} must be {wanted}, not {value!r:.100}.")
    if problems:
        raise SourceError(*problems)
    return values


def _override(key: str, value: object) -> tuple[str, Any]:
    """What `key` takes, in words ("" for an unknown key), and `value` as that, or None if it is not."""
    texts = value if isinstance(value, list) and all(isinstance(item, str) for item in value) else None
    if key in _TEXTS:
        joined = ",".join(texts) if texts and key == "license" else None
        return "a text", value if isinstance(value, str) else joined
    if key in _CARD_LISTS:
        return "a list of texts", texts
    if key in _SOURCE_LISTS:
        fits = isinstance(value, list) and all(
            isinstance(item, dict) and item == _texts_in(item) for item in value
        )
        return "a list of objects that hold texts", value if fits else None
    kind = _SAMPLING.get(key.removeprefix("sampling.")) if key.startswith("sampling.") else None
    if kind is None:
        return "", None
    return {str: "a text", int: "a whole number", float: "a number"}[kind], _sampling_value(value, kind)
