"""The `general.*` metadata: from the model card, the model's name, its sampling defaults and the user."""

import math
import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from ggufsmith.errors import GgufsmithError, SourceError, UsageError
from ggufsmith.source.files import Files, read_json
from ggufsmith.vocab.settings import GENERATION_CONFIG, json_object

MAX_FRONT_MATTER = 1 << 20
_CARD = "README.md"
_FRONT_MATTER = re.compile(r"---[ \t]*\n(.*?)(?:^---[ \t]*$|\Z)", re.DOTALL | re.MULTILINE)
_SURROGATES = re.compile("[\ud800-\udfff]")

# Keys under `general.`, in the order of llama.cpp's converter. gguf.Metadata spells the dots as underscores.
_TEXTS = """
    name author version organization finetune basename description quantized_by size_label license
    license.name license.link url doi uuid repo_url source.url source.doi source.uuid source.repo_url
""".split()  # noqa: SIM905
_SOURCE_LISTS = {"base_models": "base_model", "datasets": "dataset"}
_SOURCE_FIELDS = (
    "name",
    "author",
    "version",
    "organization",
    "description",
    "url",
    "doi",
    "uuid",
    "repo_url",
)
_TEXT_LISTS = ("tags", "languages")
_CARD_SOURCE_KEYS = (
    "base_model",
    "base_models",
    "base_model_sources",
    "datasets",
    "dataset",
    "dataset_sources",
)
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
    notes: list[str],
) -> dict[str, Any]:
    """`parameter_counts` is (total, shared, per expert, experts); all zero when no tensor is written."""
    from gguf.utility import size_label

    # Only the repository's own name counts, so that a hub id and its download give the same file.
    name = name or (hub_id or "model").rpartition("/")[2]
    values = _sampling_defaults(files, notes)
    values |= _guessed(_read_card(files, notes), config, name, parameter_counts[0])
    if overrides is not None:
        values |= _read_overrides(Path(overrides), notes)
    values["name"] = model_name or values.get("name") or name
    if not values.get("size_label") and parameter_counts[0] > 0:
        values["size_label"] = size_label(*parameter_counts)

    metadata: dict[str, Any] = {"type": "model"}
    metadata |= {key: values.get(key) for key in (*(f"sampling.{each}" for each in _SAMPLING), *_TEXTS)}
    for plural, singular in _SOURCE_LISTS.items():
        if values.get(plural) is not None:
            metadata[f"{singular}.count"] = len(values[plural])
            for index, source in enumerate(values[plural]):
                metadata |= {f"{singular}.{index}.{field}": source.get(field) for field in _SOURCE_FIELDS}
    metadata |= {key: values.get(key) or None for key in _TEXT_LISTS}
    return {
        f"general.{key}": _encodable(value)
        for key, value in metadata.items()
        if value is not None and value != ""
    }


def _encodable(value: Any) -> Any:
    """A folder's name, or an escape in YAML or JSON, can hold what UTF-8 cannot."""
    if isinstance(value, list):
        return [_encodable(item) for item in value]
    return _SURROGATES.sub("\ufffd", value) if isinstance(value, str) else value


def _read_card(files: Files, notes: list[str]) -> dict[str, Any]:
    """The card's front matter, cut down to texts, lists of texts and lists of sources."""
    try:
        front = _front_matter(files.text(_CARD) or "")
    except (GgufsmithError, ValueError) as error:
        cause = " ".join(str(error).split())[:200]
        notes.append(
            f"The front matter of {files.describe(_CARD)} is left out, as it cannot be read: {cause}"
        )
        return {}
    card: dict[str, Any] = {}
    for key, value in front.items():
        if isinstance(value, str) and value not in ("", "~", "null"):
            card[key] = value
        elif isinstance(value, list) and key in _CARD_SOURCE_KEYS:
            card[key] = [
                _texts_in(item) if isinstance(item, dict) else item
                for item in value
                if item and not isinstance(item, list)
            ]
        elif isinstance(value, list):
            card[key] = [item for item in value if isinstance(item, str) and item]
    return card


def _front_matter(text: str) -> dict[str, Any]:
    match = _FRONT_MATTER.match(re.sub("\r\n?", "\n", text))
    if match is None:
        return {}
    if len(match[1]) > MAX_FRONT_MATTER:
        raise ValueError(f"it is longer than {MAX_FRONT_MATTER} characters")
    import yaml

    try:
        # This loader leaves every scalar a text: the language "no" and the version 1.10 stay as written.
        front = yaml.load(match[1].replace("\t", "  "), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError, OverflowError) as error:
        raise ValueError(str(error)) from error
    if not isinstance(front, dict | None):
        raise ValueError("it is not a list of keys and values")
    return front or {}


def _texts_in(source: dict[str, Any]) -> dict[str, str]:
    return {key: value for key, value in source.items() if isinstance(value, str)}


def _guessed(card: dict[str, Any], config: Mapping[str, Any], name: str, parameters: int) -> dict[str, Any]:
    """By gguf's own rules for a card and a name, since they also decide the default file name."""
    from gguf.metadata import Metadata

    former = config.get("_name_or_path")
    # A bare commit hash or a path says nothing about the model.
    is_name = isinstance(former, str) and former.strip("./") and not re.search(r"\\|^/|[0-9a-f]{40}", former)
    folder: Any = PurePosixPath(name)
    guess = Metadata.apply_metadata_heuristic(
        Metadata(), card, {"_name_or_path": former} if is_name else {}, folder, parameters
    )
    texts = {key: getattr(guess, key.replace(".", "_")) for key in _TEXTS}
    values = {key: ",".join(value) if isinstance(value, list) else value for key, value in texts.items()}
    return values | {key: getattr(guess, key) for key in (*_SOURCE_LISTS, *_TEXT_LISTS)}


def _sampling_defaults(files: Files, notes: list[str]) -> dict[str, Any]:
    generation = json_object(files, GENERATION_CONFIG)
    values = {}
    for key, kind in _SAMPLING.items():
        spelling = key if key in generation else _GENERATION_SPELLINGS.get(key, key)
        if generation.get(spelling) is not None:
            values[f"sampling.{key}"] = typed = _sampling_value(generation[spelling], kind)
            if typed is None:
                notes.append(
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


def _read_overrides(path: Path, notes: list[str]) -> dict[str, Any]:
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
            notes.append(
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
    if key in _TEXT_LISTS:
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
