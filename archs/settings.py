"""The config half of a declaration. A setting is read, written as GGUF keys, and recovered from them."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from ggufsmith.archs import kinds
from ggufsmith.archs.config import ABSENT, Config, Hparams, put
from ggufsmith.archs.facts import FileFacts


class Setting:
    """A later setting replaces an earlier one of the same name, so a family can adjust a shared list."""

    name: str

    def read(self, config: Config, h: Hparams) -> None:
        """Sets attributes of `h`, or tells `config` what is wrong."""

    def check(self, config: Config, h: Hparams) -> None:
        """Runs once every setting has been read without a fault."""

    def resolve(self, config: Config, h: Hparams) -> None:
        """Amends `config.resolved`, where transformers would not take the keys as they were read."""

    def keys(self, h: Hparams) -> dict[str, Any]:
        """Its GGUF keys, without the architecture's prefix."""
        return {}

    def recover(self, file: FileFacts, config: dict[str, Any]) -> None:
        """Adds to `config` what the file tells of this setting."""


def _words(names: str | tuple[str, ...]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else names


@dataclass(frozen=True)
class Field(Setting):
    """A value of the config, known to the declaration as `h.<name>`.

    `spellings` are its config keys, dotted if nested. The first that is given wins, and `restore` writes the
    first, or else `restored_as`.
    `default` is transformers' own, or a function of the fields before it. Without one the key is required.
    `null` is what an explicit null stands for, where that is not the default.
    `gguf` names the keys that carry it, and `from_file` recovers it where none does.
    """

    name: str
    spellings: str | tuple[str, ...]
    kind: kinds.Kind
    default: Any = ABSENT
    _: KW_ONLY
    gguf: str | tuple[str, ...] = ()
    null: Any = ABSENT
    from_file: Callable[[FileFacts], Any] | None = None
    restored_as: str | None = None

    def read(self, config: Config, h: Hparams) -> None:
        key, value = config.first(_words(self.spellings))
        if value is None and self.null is not ABSENT:
            value = self.null
        elif value is None and self.kind is kinds.flag:
            value = False
        elif value is None and self.default is not None and not callable(self.default):
            value = config.checked(key, value, self.kind)
        else:
            value = config.value(_words(self.spellings), self.kind, self.default)
        if callable(value):
            # A derived default cannot be trusted once the fields that it uses may be faulty.
            value = ABSENT if config.problems else value(h)
            value = value if value is ABSENT or value is None else config.checked(key, value, self.kind)
        setattr(h, self.name, value)
        for spelling in _words(self.spellings):
            config.resolved.pop(spelling, None)
        if value is not None or self.default is not None:
            config.resolved[self.restored_as or _words(self.spellings)[0]] = value

    def keys(self, h: Hparams) -> dict[str, Any]:
        value = getattr(h, self.name)
        return {} if value is None else dict.fromkeys(_words(self.gguf), value)

    def recover(self, file: FileFacts, config: dict[str, Any]) -> None:
        if self.from_file:
            value = self.from_file(file)
        else:
            value = next((found for key in _words(self.gguf) if (found := file.key(key)) is not None), ABSENT)
        if value is not ABSENT:
            put(config, self.restored_as or _words(self.spellings)[0], value)


class Require(Setting):
    """Refuses a config whose `key` is none of `allowed`, because llama.cpp would run it wrongly in silence.

    `default` is transformers' value for an absent key, where that is not the first one allowed.
    """

    def __init__(self, key: str, *allowed: Any, why: str, default: Any = ABSENT) -> None:
        self.name, self.allowed, self.why, self.default = key, allowed, why, default

    def read(self, config: Config, h: Hparams) -> None:
        value = config.get(self.name)
        if value is not ABSENT and value not in self.allowed:
            config.refuse(self.name, value, self.why)
        elif value is ABSENT and self.default is not ABSENT and self.default not in self.allowed:
            config.refuse(f"{self.name} is not given, so it", self.default, self.why)

    def resolve(self, config: Config, h: Hparams) -> None:
        usual = self.allowed[0]
        if self.name not in config.resolved:
            return
        if usual is None:
            del config.resolved[self.name]
        elif config.resolved[self.name] is None or isinstance(usual, bool):
            config.resolved[self.name] = usual

    def recover(self, file: FileFacts, config: dict[str, Any]) -> None:
        if self.default is not ABSENT:
            put(config, self.name, self.allowed[0])


@dataclass(frozen=True)
class Rule(Setting):
    """A condition on several fields. `fault` says what is wrong, if anything."""

    name: str
    fault: Callable[[Any], str | None]
    _: KW_ONLY
    # The first release's way to make a `Limit`.
    engine: bool = False

    def check(self, config: Config, h: Hparams) -> None:
        if fault := self.fault(h):
            (config.refusals if self.engine else config.problems).append(f"config.json: {fault}")


@dataclass(frozen=True)
class Limit(Rule):
    """A rule of llama.cpp's: a config that breaks it is legal, but cannot be run there."""

    _: KW_ONLY
    engine: bool = True


@dataclass(frozen=True)
class Formula(Setting):
    """A value that follows from the fields, and has no key in the config."""

    name: str
    compute: Callable[[Any], Any]

    def read(self, config: Config, h: Hparams) -> None:
        setattr(h, self.name, ABSENT if config.problems else self.compute(h))


@dataclass(frozen=True)
class Without(Setting):
    """Takes the setting of this name out of a shared list."""

    name: str


def has_tensor(suffix: str) -> Callable[[FileFacts], bool]:
    """A `from_file` for a flag that adds a tensor to the layers."""
    return lambda file: file.has(suffix)
