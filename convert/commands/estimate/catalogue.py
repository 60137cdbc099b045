"""The built-in configs of large models, found by short name or hub id."""

import difflib
import re
import tomllib
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple


class KnownModel(NamedTuple):
    name: str
    hub_id: str
    config: dict[str, Any]
    aliases: tuple[str, ...] = ()


@cache
def entries() -> tuple[KnownModel, ...]:
    tables = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
    return tuple(
        KnownModel(name, table["hub_id"], table["config"], tuple(table.get("aliases", ())))
        for name, table in tables.items()
    )


def find(name: str) -> KnownModel | None:
    return _by_key().get(_key(name))


def nearest(name: str) -> KnownModel | None:
    """One that the name shortens or extends, or else a like name. Another size or version is no slip."""
    key = _key(name)
    if len(begun := {each.name: each for known, each in _by_key().items() if known.startswith(key)}) == 1:
        return begun.popitem()[1]
    alike = [known for known in _by_key() if re.findall(r"\d+", known)[:1] == re.findall(r"\d+", key)[:1]]
    close = [known for known in alike if key.startswith(known)] or difflib.get_close_matches(
        key, alike, 1, 0.75
    )
    return _by_key()[close[0]] if close else None


def _by_key() -> dict[str, KnownModel]:
    return {
        _key(name): entry
        for entry in entries()
        for name in (entry.name, entry.hub_id, entry.hub_id.partition("/")[2], *entry.aliases)
    }


def _key(name: str) -> str:
    return re.sub(r"[-_./\s]", "", name.casefold())
