"""A model in several files: their names, and their headers checked against one another."""

import os
import re
from pathlib import Path

import numpy as np

from ggufsmith.errors import SourceError
from ggufsmith.gguf_io.header import Header, read_header

SPLIT_KEYS = ("split.no", "split.count", "split.tensors.count")
_PART_NAME = re.compile(r"(?P<stem>.*)-(?P<number>[0-9]{5})-of-(?P<count>[0-9]{5})\.gguf", re.DOTALL)


def read_parts(path: Path) -> dict[Path, Header]:
    """The header of each file of a model, in order, checked against one another."""
    given = read_header(path)
    count = _split_number(given, "split.count", path)
    # llama-gguf-split leaves a count of 0 in a merged file.
    if count is None or count <= 1:
        return {path: given}
    paths = _siblings(path, count)
    missing = [part for part in paths if not os.path.exists(part)]
    if missing:
        raise SourceError(*(f"{part} is missing: put all {count} parts in one folder" for part in missing))
    parts = {part: given if part == path else read_header(part) for part in paths}
    problems = _disagreements(parts)
    if problems:
        raise SourceError(*(f"{problem}: the parts may come from different runs" for problem in problems))
    return parts


def _split_number(header: Header, key: str, path: Path) -> int | None:
    value = header.metadata.get(key)
    if value is None:
        return None
    if not isinstance(value, int | np.integer):
        raise SourceError(f"{path} is damaged: {key} is not an integer. Download or convert it again.")
    return int(value)


def whole_path(path: Path) -> Path:
    """The name that a model goes by in any number of files, from the name of the whole or of any part."""
    match = _PART_NAME.fullmatch(path.name)
    return path.with_name((match["stem"] if match else path.name.removesuffix(".gguf")) + ".gguf")


def part_paths(whole: Path, count: int) -> list[Path]:
    """The names of a split model's files, from the name of the whole or of any part."""
    stem = whole_path(whole).name.removesuffix(".gguf")
    return [whole.with_name(f"{stem}-{number:05d}-of-{count:05d}.gguf") for number in range(1, count + 1)]


def _siblings(path: Path, count: int) -> list[Path]:
    match = _PART_NAME.fullmatch(path.name)
    if match is None or not 1 <= int(match["number"]) <= int(match["count"]) == count:
        raise SourceError(
            f"{path} is one of {count} parts, which are found by name: "
            f"call them NAME-00001-of-{count:05d}.gguf and so on"
        )
    return part_paths(path, count)


def _disagreements(parts: dict[Path, Header]) -> list[str]:
    first, first_header = next(iter(parts.items()))
    total = sum(len(header.tensors) for header in parts.values())
    problems = []
    owners: dict[str, Path] = {}
    for number, (path, header) in enumerate(parts.items()):
        for key, expected in zip(SPLIT_KEYS, (number, len(parts), total), strict=True):
            found = _split_number(header, key, path)
            if found != expected:
                problems.append(f"{path} has {key} = {found}, where the files call for {expected}")
        if header.big_endian != first_header.big_endian:
            problems.append(f"{path} and {first.name} differ in byte order")
        for info in header.tensors:
            if owners.setdefault(info.name, path) != path:
                problems.append(f"tensor {info.name!r} is in both {owners[info.name].name} and {path.name}")
    return problems
