"""The files that go by one model's name, however many splits it had: claims them, and tells what is left."""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from ggufsmith.base import atomic, atomic_set
from ggufsmith.base.context import Context
from ggufsmith.base.wording import listed
from ggufsmith.gguf_io.splits import whole_path

_SPLIT = r"(-\d{5}-of-\d{5})?(\.gguf)?"
_RANK = r"(-tp\d+of\d+)?(-ep\d+of\d+)?"
_LEFTOVER = r"\.(partial|calibration|lock|earlier|finished|(\w+\.)?ggufsmith-\w+)"
_NAMED = 8


@contextmanager
def claimed(first: Path, ctx: Context) -> Iterator[None]:
    """Keeps other runs off the model whose first file is `first`, even those that split it otherwise."""
    name = whole_path(first)
    with atomic_set.claimed(name, ctx):
        yield
        stem = re.sub(_RANK + r"\.gguf$", "", name.name)
        found = atomic.siblings(name, re.escape(stem) + _RANK + _SPLIT + _LEFTOVER)
        if left := [path for path in found if path != atomic.lock_of(name)]:
            ctx.note(
                f"Another run has left {listed(left, _NAMED)}. "
                "Run its command again to finish it, or delete that."
            )


def with_suffix(path: Path, suffix: str) -> list[Path]:
    """What lies beside any file of this model under that file's name and `suffix`."""
    stem = whole_path(path).name.removesuffix(".gguf")
    return atomic.siblings(path, re.escape(stem) + _SPLIT + re.escape(suffix))


def note_other_splits(paths: Collection[Path], ctx: Context) -> None:
    """An earlier model in another number of files is the user's, but must not be taken for the new one."""
    names = {each.name for each in paths}
    for path in {whole_path(path): path for path in paths}.values():
        found = (each for each in with_suffix(path, "") if each.suffix == ".gguf" and os.path.isfile(each))
        if others := [each.name for each in found if each.name not in names]:
            ctx.note(
                f"{path.parent} also holds an earlier model of this name in another number of files, "
                f"which was left as it is: {listed(others, _NAMED)}. Delete it, unless you need both."
            )
