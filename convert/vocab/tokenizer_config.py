"""What the small JSON files beside a vocabulary say about it."""

from collections.abc import Mapping
from typing import Any

from ggufsmith.archs import Tokenizer
from ggufsmith.base.context import Context
from ggufsmith.errors import SourceError
from ggufsmith.source.files import Files
from ggufsmith.vocab.vocabulary import ROLE_KEYS, AddedToken, is_id, quoted

TOKENIZER_CONFIG = "tokenizer_config.json"
GENERATION_CONFIG = "generation_config.json"
_SPECIAL_TOKENS_MAP = "special_tokens_map.json"
_ADDED_TOKENS = "added_tokens.json"


def added_token(number: object, entry: object, origin: str) -> AddedToken:
    """One added token, as tokenizer.json and tokenizer_config.json both spell it."""
    if isinstance(number, str) and number.isascii() and number.isdigit() and len(number) < 12:
        number = int(number)
    text = entry.get("content") if isinstance(entry, dict) else None
    if not (isinstance(number, int) and is_id(number) and isinstance(text, str) and isinstance(entry, dict)):
        raise SourceError(
            f"{origin}: added token {quoted([entry])} needs a text as its content and an id from 0 up. "
            "Correct it, or save the tokenizer again."
        )
    minds_neighbours = any(entry.get(flag) for flag in ("lstrip", "rstrip", "single_word"))
    special, normalized = bool(entry.get("special")), bool(entry.get("normalized"))
    return AddedToken(number, text, special, origin, minds_neighbours, normalized)


class Settings:
    """tokenizer_config.json and its older companions, read with transformers' order of precedence."""

    def __init__(
        self, files: Files, config: Mapping[str, Any], family: Tokenizer, override: str | None, ctx: Context
    ) -> None:
        self.files, self.family, self.ctx = files, family, ctx
        self.override = override  # the pre-tokenizer that the user named
        self.origin = files.describe(TOKENIZER_CONFIG)
        self.values = files.json_object(TOKENIZER_CONFIG) or {}
        self.generation = files.json_object(GENERATION_CONFIG) or {}
        inner = config.get("text_config")
        outer = {key: value for key, value in config.items() if value is not None}
        self.config = {**(inner if isinstance(inner, dict) else {}), **outer}
        # The older files count only for a tokenizer that was saved before this key replaced them.
        self._is_legacy = self.values.get("added_tokens_decoder") is None
        for key, value in (files.json_object(_SPECIAL_TOKENS_MAP) or {}).items():
            if self._is_legacy and isinstance(value, list) and isinstance(self.values.get(key), list):
                self.values[key] = self.values[key] + value
            elif self._is_legacy or key not in self.values:
                self.values[key] = value

    @property
    def tokenizer_class(self) -> str:
        name = self.values.get("tokenizer_class") or self.config.get("tokenizer_class")
        return name.removesuffix("Fast") if isinstance(name, str) else ""

    def flag(self, key: str) -> bool | None:
        value = self.values.get(key)
        if value is not None and not isinstance(value, bool):
            raise SourceError(f"{self.origin}: {key} is {quoted([value])}. Set it to true or false.")
        return value

    def token(self, role: str) -> str | None:
        return self._text(f"{role}_token", self.values.get(f"{role}_token"))

    def role_tokens(self) -> dict[str, str]:
        """The text of bos, eos and the other special tokens that have a GGUF key."""
        texts = {role: self.token(role) for role in ROLE_KEYS}
        return {role: text for role, text in texts.items() if text}

    def other_special_tokens(self) -> list[str]:
        texts = []
        for key in ("additional_special_tokens", "extra_special_tokens"):
            entries = self.values.get(key) or []
            if isinstance(entries, dict):
                entries = list(entries.values())
            if not isinstance(entries, list):
                raise SourceError(f"{self.origin}: {key} is {quoted([entries])}. Make it a list of tokens.")
            texts += [self._text(key, entry) for entry in entries]
        return [text for text in texts if text]

    def added_tokens(self) -> list[AddedToken]:
        if self._is_legacy:
            origin = self.files.describe(_ADDED_TOKENS)
            entries = (self.files.json_object(_ADDED_TOKENS) or {}).items()
            return [added_token(number, {"content": text}, origin) for text, number in entries]
        decoder = self.values["added_tokens_decoder"]
        if not isinstance(decoder, dict):
            raise SourceError(
                f"{self.origin}: added_tokens_decoder must map ids to tokens. Save the tokenizer again."
            )
        return [added_token(number, entry, self.origin) for number, entry in decoder.items()]

    def config_ids(self, role: str) -> list[int]:
        return _ids(self.config, role, self.files.describe("config.json"))

    def generation_ids(self, role: str) -> list[int]:
        return _ids(self.generation, role, self.files.describe(GENERATION_CONFIG))

    def _text(self, key: str, entry: object) -> str | None:
        text = entry.get("content", entry) if isinstance(entry, dict) else entry
        if text is not None and not isinstance(text, str):
            raise SourceError(f"{self.origin}: {key} holds {quoted([entry])}. Give the token's text there.")
        return text


def _ids(values: Mapping[str, Any], role: str, origin: str) -> list[int]:
    """The ids under `<role>_token_id`, which may be one or a list. A negative id means none."""
    key = f"{role}_token_id"
    value = values.get(key)
    numbers = [number for number in (value if isinstance(value, list) else [value]) if number is not None]
    if not all(type(number) is int or (type(number) is float and number.is_integer()) for number in numbers):
        raise SourceError(f"{origin}: {key} is {quoted([value])}. Give a token id, or a list of them.")
    return [int(number) for number in numbers if number >= 0]
