"""Reading config.json: spellings, nesting, and a list of what is wrong with it."""

import json
import reprlib
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, Final

from ggufsmith.archs.kinds import Kind

ABSENT: Final[Any] = object()
# The `general.architecture` of every projector.
PROJECTOR_ARCHITECTURE = "clip"
# A projector's config also has, under these keys, the file of this name and the ids of its tokens by role.
PREPROCESSOR, TOKEN_IDS = "preprocessor_config", "token_ids"


class Hparams(SimpleNamespace):
    """A model's hyper-parameters, under the names that its declaration's fields give them.

    It takes any name. To have `h` checked, annotate it with `Decoder` or a subclass instead.
    """


def shown(value: Any) -> str:
    """A config value for a message: as JSON spells it, and short."""
    if value is None or isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, int) and value.bit_length() > 128:
        return "an enormous number"
    return reprlib.repr(value)


def text_model_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """The language model's keys, which a multimodal config keeps under `text_config`."""
    if isinstance(thinker := config.get("thinker_config"), Mapping):
        # In a model that also speaks, this is the part that writes.
        config = {**config, **thinker}
    inner = config.get("text_config")
    if not isinstance(inner, Mapping):
        return dict(config)
    merged = {**config, **inner}
    # The outer model owns the head, so it may tie it whatever the inner config says.
    if config.get("tie_word_embeddings") is True:
        merged["tie_word_embeddings"] = True
    return merged


def untied(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config of a checkpoint whose stored head turned out to differ from its embedding."""
    changed = {**config, "tie_word_embeddings": False}
    if isinstance(config.get("text_config"), Mapping):
        changed["text_config"] = {**config["text_config"], "tie_word_embeddings": False}
    return changed


def put(config: dict[str, Any], key: str, value: Any) -> None:
    """Sets a key, which is dotted if it is nested."""
    *parents, last = key.split(".")
    for parent in parents:
        config = config.setdefault(parent, {})
    config[last] = value


def _file_and_key(key: str) -> tuple[str, str]:
    first, _, rest = key.partition(".")
    return (f"{PREPROCESSOR}.json", rest) if first == PREPROCESSOR else ("config.json", key)


class Config:
    """Gives checked values, and collects the faults instead of stopping at the first."""

    def __init__(self, raw: Mapping[str, Any]) -> None:
        self.raw = text_model_config(raw)
        self.problems: list[str] = []
        self.refusals: list[str] = []
        self.notes: list[str] = []
        # Each dotted key that has been read, with the value that it was taken for.
        self.resolved: dict[str, Any] = {}

    def get(self, key: str) -> Any:
        """The unchecked value of a dotted key, or ABSENT."""
        value: Any = self.raw
        path = key.split(".")
        for depth, part in enumerate(path):
            if value is None or value is ABSENT:
                return ABSENT
            if not isinstance(value, Mapping):
                self.malformed(".".join(path[:depth]), value, "an object")
                return ABSENT
            value = value.get(part, ABSENT)
        if value is not ABSENT:
            self.resolved.setdefault(key, value)
        return value

    def first(self, keys: Sequence[str]) -> tuple[str, Any]:
        """The first spelling that has a value. Failing that, its value is None or ABSENT."""
        found = [(key, value) for key in keys if (value := self.get(key)) is not ABSENT]
        return next((pair for pair in found if pair[1] is not None), found[0] if found else (keys[0], ABSENT))

    def value(self, keys: Sequence[str], kind: Kind, default: Any = ABSENT) -> Any:
        """The checked value, or the default if it is absent or null. ABSENT after a fault."""
        key, value = self.first(keys)
        if value is not ABSENT and value is not None:
            value = self.resolved[key] = self.checked(key, value, kind)
            return value
        if default is ABSENT:
            file, key = _file_and_key(key)
            self.problems.append(f"{file} gives no {key}: add it from the model's original config")
        return default

    def checked(self, key: str, value: Any, kind: Kind) -> Any:
        try:
            return kind(value)
        except ValueError as expected:
            self.malformed(key, value, str(expected))
            return ABSENT

    def malformed(self, key: str, value: Any, expected: str) -> None:
        file, key = _file_and_key(key)
        problem = f"{file}: {key} is {shown(value)}, but must be {expected}"
        if problem not in self.problems:
            self.problems.append(problem)

    def refuse(self, key: str, value: Any, why: str) -> None:
        self.refusals.append(f"config.json: {key} is {shown(value)}, but {why}")
