"""The model-written texts that ship in the package: one to calibrate on, and another to evaluate on."""

import heapq
import itertools
import json
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

from ggufsmith.runner.texts.records import Chat, Document, Record

NAME = "the built-in text"
_FOLDER = Path(__file__).parent.with_name("builtin")

Item = TypeVar("Item")


def kinds_of(purpose: Literal["calibration", "evaluation"]) -> dict[str, list[Record]]:
    """Each kind of writing, such as code or chats, with its records."""
    return {
        path.stem: list(map(_record, tomllib.loads(path.read_text(encoding="utf-8"))["piece"]))
        for path in sorted((_FOLDER / purpose).glob("*.toml"))
    }


def calibration_records() -> Iterator[Record]:
    kinds = list(kinds_of("calibration").values())
    return _evenly_mixed(kinds, [[len(_words(record).encode()) for record in kind] for kind in kinds])


def _evenly_mixed(kinds: Sequence[Sequence[Item]], sizes: Sequence[Sequence[int]]) -> Iterator[Item]:
    """Merges the kinds so that each has the same share of any prefix as it has of the whole."""

    def placed(items: Sequence[Item], lengths: Sequence[int]) -> Iterator[tuple[float, Item]]:
        total = sum(lengths)
        for item, length, end in zip(items, lengths, itertools.accumulate(lengths), strict=True):
            yield (end - length / 2) / total, item

    return (item for _, item in heapq.merge(*map(placed, kinds, sizes), key=lambda entry: entry[0]))


def _words(record: Record) -> str:
    return record.as_text or "" if isinstance(record, Chat) else record.text


def _record(piece: dict[str, Any]) -> Record:
    """Tools and calls are JSON in a string, which TOML holds more readably than tables in tables."""
    if "text" in piece:
        return Document(piece["text"], NAME)
    messages, lines = [], [piece["tools"].strip()] if "tools" in piece else []
    for written in piece["messages"]:
        message = {"content": "", **{key: value.strip() for key, value in written.items()}}
        parts = filter(None, map(message.get, ("reasoning_content", "content", "tool_calls")))
        lines.append(f"{message['role'].title()}: " + "\n".join(parts))
        if "tool_calls" in message:
            message["tool_calls"] = [
                {"type": "function", "function": call} for call in json.loads(message["tool_calls"])
            ]
        messages.append(message)
    tools = [{"type": "function", "function": tool} for tool in json.loads(piece.get("tools", "[]"))]
    return Chat(messages, NAME, tools or None, "\n\n".join(lines))
