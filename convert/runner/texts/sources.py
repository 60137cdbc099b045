"""A file, a pipe, a folder or a list, opened once and read only as far as it is needed."""

import bz2
import gzip
import io
import itertools
import lzma
import mimetypes
import os
import re
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

from ggufsmith.base.context import Context
from ggufsmith.base.text import text_stream
from ggufsmith.base.wording import listed
from ggufsmith.errors import SourceError, UsageError, reported_as
from ggufsmith.runner.options import TextSource
from ggufsmith.runner.texts import rows
from ggufsmith.runner.texts.records import LONGEST_RECORD, Chat, Document, Plain, Record
from ggufsmith.runner.texts.shapes import Shapes, is_turn
from ggufsmith.source.files import refuse_lfs_pointer

_HEAD = 4096
_JSON = (".json", ".jsonl", ".ndjson")
_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_PACKED = (".gz", ".bz2", ".xz")
_DATA = {*_JSON, *_DELIMITERS, ".parquet", ".arrow"}
_UNPACKERS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY&SY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
}
_AN_IMATRIX = "an importance matrix, not a text; give it to a conversion as --imatrix"
_NOT_TEXT = {
    rb"GGUF.\0.*imatrix|..\0\0.\0\0\0[\w.]+\.weight": _AN_IMATRIX,
    rb"GGUF.\0": "a GGUF file, not a text",
    rb"%PDF-": "a PDF; save its words as plain text",
    rb"\{\\rtf": "in Rich Text Format; save it as plain text",
    rb"PK\x03\x04": "a zip archive or an office document; unpack it, or save it as plain text or CSV",
    rb".{257}ustar[\0 ]": "a tar archive; unpack it and give the folder",
    rb"\x28\xb5\x2f\xfd": "packed with zstd; unpack it, or pipe `zstd -dc` into /dev/stdin",
}
# A run's output may lie in the text's folder, and what is kept beside it must not change the text.
_OWN_WORK = re.compile(r".+\.(gguf\.(lock|partial|calibration)|ggufsmith-\w+|recipe(-\d+)?\.toml)")
_ABOUT_DATA = re.compile(r"(readme|license)(\.\w+)?|(dataset_infos?|dataset_dict|state)\.json", re.IGNORECASE)


class OpenText:
    """Records that can be gone through once. The first is read at once, so that most faults show early."""

    def __init__(self, name: str, records: Iterable[Record]) -> None:
        self.name = name
        self._rest = rest = iter(records)
        blank: list[Record] = []
        for record in rest:
            if isinstance(record, Chat) or record.text.strip():
                self._records = itertools.chain(blank, [record], rest)
                return
            blank.append(record)
        raise SourceError(f"{name} is empty; give a text of a few thousand words")

    def __iter__(self) -> Iterator[Record]:
        return self._records

    def close(self) -> None:
        if isinstance(self._rest, Generator):
            self._rest.close()


def open_text(source: TextSource, ctx: Context) -> OpenText:
    if isinstance(source, OpenText):
        return source
    require_text(source)
    name = str(path_of(source))
    if isinstance(source, str | os.PathLike):
        return OpenText(name, _of_path(Path(source), ctx))
    return OpenText(name, _of_items(source, name, ctx))


def path_of(source: TextSource) -> Path:
    """A text that is in memory has a name in its place."""
    if isinstance(source, OpenText):
        return Path(source.name)
    return Path(source if isinstance(source, str | os.PathLike) else "the given text")


def files_of(source: TextSource | None) -> list[Path]:
    """Those that no output may replace."""
    if isinstance(source, str | os.PathLike):
        return (
            list(filter(_may_be_text, _files_in(Path(source)))) if os.path.isdir(source) else [Path(source)]
        )
    items = source if isinstance(source, list | tuple) else ()
    return [path for item in items if isinstance(item, os.PathLike) for path in files_of(item)]


def require_text(source: TextSource) -> None:
    """What can be told without opening it, and so before a model is downloaded."""
    if isinstance(source, str) and ("\n" in source or (len(source) > 255 and not os.path.exists(source))):
        raise UsageError("A string is taken for a file's name. Give a text itself in a list: [text].")
    if isinstance(source, str | os.PathLike):
        with reported_as(SourceError, OSError, ValueError, about=f"cannot read the text {source}"):
            os.stat(source)
    elif isinstance(source, Mapping | bytes | io.IOBase) or not isinstance(source, Iterable):
        raise UsageError(
            f"The text is a {type(source).__name__}. Give a path, or a list of strings, chats or records, "
            "such as one split of a data set."
        )


def _of_items(source: Any, name: str, ctx: Context) -> Iterator[Record]:
    shapes = Shapes(name, ctx)
    # A data frame would give its columns' names.
    items = (row.to_dict() for _, row in source.iterrows()) if hasattr(source, "iterrows") else source
    if isinstance(items, list | tuple) and items and all(map(is_turn, items)):
        items = [items]
    for number, item in enumerate(items, 1):
        where = f"{name}, item {number}"
        if isinstance(item, os.PathLike):
            yield from _of_path(Path(item), ctx, whole=True)
        elif isinstance(item, str) and Path(item[-20:]).suffix and os.path.isfile(item):
            raise UsageError(f"{where} is the name of a file. To have it read, give Path({item!r}).")
        else:
            with reported_as(SourceError, RecursionError, about=f"{where} is nested too deeply"):
                yield from shapes.records(item, where)


def _of_path(path: Path, ctx: Context, *, whole: bool = False) -> Iterator[Record]:
    if not path.is_dir():
        yield from _of_file(path, ctx, whole)
        return
    found = _files_in(path)
    files = list(filter(_may_be_text, found))
    data = [file for file in files if not _ABOUT_DATA.fullmatch(file.name)]
    if any(_suffix(file) in _DATA for file in data):
        files = data
    if passed := [file.name for file in sorted(set(found) - set(files))]:
        ctx.note(f"{path}: passed over {listed(passed, 3)}, as no part of the text")
    for count, file in enumerate(files, 1):
        try:
            yield from _of_file(file, ctx, whole=True)
        except GeneratorExit:
            if count < len(files):
                ctx.note(
                    f"{path}: the first {count:,} of its {len(files):,} files gave all the tokens needed"
                )
            raise


def _files_in(folder: Path) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise SourceError(f"cannot read the text {folder}: {error}")

    files = []
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        folders[:] = [name for name in folders if not (_is_ignored(name) or name.startswith("__"))]
        files += [Path(parent, name) for name in names if not _is_ignored(name)]
    return sorted(files)


def _is_ignored(name: str) -> bool:
    return name.startswith(".") or bool(_OWN_WORK.fullmatch(name))


def _may_be_text(path: Path) -> bool:
    # Some systems take TypeScript's .ts for a video.
    kind = mimetypes.guess_type(path.name)[0] if path.suffix != ".ts" else None
    return path.suffix not in (".gguf", ".db") and not (kind or "").startswith(("image/", "audio/", "video/"))


def _suffix(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() in _PACKED else path).suffix.lower()


def _of_file(path: Path, ctx: Context, whole: bool) -> Iterator[Record]:
    """`whole` makes plain text a document, as it is among others."""
    faults = (OSError, EOFError, zlib.error, lzma.LZMAError, RecursionError)
    with reported_as(SourceError, *faults, about=f"cannot read the text {path}"), ExitStack() as stack:
        file: IO[bytes] = stack.enter_context(path.open("rb"))
        head, stream = _with_head(file)
        while unpack := next((way for magic, way in _UNPACKERS.items() if re.match(magic, head)), None):
            file = stream
            head, stream = _with_head(stack.enter_context(unpack(stream)))
        refuse_lfs_pointer(head, str(path))
        for magic, what in _NOT_TEXT.items():
            if re.match(magic, head, re.DOTALL):
                raise SourceError(f"{path} is {what}")
        try:
            if head.startswith(b"PAR1\x15"):
                found = rows.arrow_rows(file if file.seekable() else stream, str(path), parquet=True)
            elif head.startswith(b"\xff\xff\xff\xff"):
                found = rows.arrow_rows(stream, str(path), parquet=False)
            else:
                window = rows.Window(text_stream(stream), str(path))
                if (table := _rows_in(window, _suffix(path), ctx)) is None:
                    yield from _of_plain(window, whole)
                    return
                found = table
            shapes = Shapes(str(path), ctx)
            for row, where in found:
                yield from shapes.records(row, where)
        except UnicodeError as error:
            raise SourceError(f"{path} is not Unicode text ({error}); save it as UTF-8") from error


def _rows_in(window: rows.Window, suffix: str, ctx: Context) -> rows.Rows | None:
    """The name tells the format. Where it does not, as with a pipe, the first record does."""
    window.grow()
    if suffix in _DELIMITERS:
        return rows.csv_rows(window, _DELIMITERS[suffix], ctx)
    if suffix in _JSON or rows.looks_like_json(window, any_fields=not suffix):
        return rows.json_rows(window)
    header = None if suffix else rows.find_header(window.text, rows=1)
    if header and re.search(rf'\S{re.escape(header[0])}(\S| ")', window.text.partition("\n")[0]):
        return rows.csv_rows(window, header[0], ctx)
    return None


def _of_plain(window: rows.Window, whole: bool) -> Iterator[Record]:
    while whole and len(window.text) < LONGEST_RECORD:
        if not window.grow():
            yield Document(window.text, window.name)
            return
    while window.text or window.grow():
        yield Plain(window.take(len(window.text)), window.name)


def _with_head(file: IO[bytes]) -> tuple[bytes, io.BufferedReader]:
    """The first bytes, and a stream that still has them. A pipe's `peek` may give a single one."""
    head = file.read(_HEAD)
    return head, io.BufferedReader(_Rejoined(head, file))


class _Rejoined(io.RawIOBase):
    def __init__(self, head: bytes, rest: IO[bytes]) -> None:
        self._head, self._rest = io.BytesIO(head), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._head.read(len(buffer)) or self._rest.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)
