"""Saves the types that a size target chose, and never in place of a recipe that the user wrote or changed."""

import itertools
import os
import zlib
from collections.abc import Collection
from pathlib import Path

from ggufsmith.base import atomic
from ggufsmith.base.context import Context


def save_recipe(model: Path, text: str, inputs: Collection[Path], ctx: Context) -> Path:
    """As `NAME.recipe.toml`, or else as `NAME.recipe-2.toml` and so on."""
    stem, body = model.with_name(model.name.removesuffix(".gguf") or model.name), text.encode()
    others = (f".recipe-{number}.toml" for number in itertools.count(2))
    paths = (atomic.beside(stem, suffix) for suffix in itertools.chain([".recipe.toml"], others))
    path = usual = next(paths)
    while not _is_free(path, body, inputs):
        path = next(paths)
    with atomic.replacing(path, ctx) as temporary:
        temporary.write_bytes(body + _seal(body))
    if path != usual:
        ctx.note(f"{usual} is yours, and was left as it is. The recipe of {model.name} is {path}.")
    return path


def _is_free(path: Path, body: bytes, inputs: Collection[Path]) -> bool:
    if not os.path.lexists(path):
        return True
    try:
        held = path.read_bytes() if path.is_file() else b""
    except OSError:
        return False
    earlier = held[: -len(_seal(b""))]
    is_input = any(os.path.exists(each) and path.samefile(each) for each in inputs) if held else False
    return held == body or (held == earlier + _seal(earlier) and (earlier == body or not is_input))


def _seal(body: bytes) -> bytes:
    return f"\n# The next run replaces this file, unless you change it. ({zlib.crc32(body):08x})\n".encode()
