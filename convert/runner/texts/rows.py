"""The rows of JSON, CSV, Parquet and Arrow files, one at a time, each with its place in the file."""

import csv
import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from typing import IO, Any

from ggufsmith.base import extras
from ggufsmith.base.context import Context
from ggufsmith.errors import SourceError, reported_as
from ggufsmith.runner.texts.records import LONGEST_RECORD
from ggufsmith.runner.texts.shapes import KNOWN_FIELDS, field_name, is_turn

Rows = Iterator[tuple[Any, str]]

PIECE = 1 << 16
_SPACE = re.compile(r"[\s\ufeff]*")
_DECODER = json.JSONDecoder(strict=False)
_DELIMITERS = ",;\t|"
_TITLE_ROWS = 10


class Window:
    """The part of a text that has been read and not yet used. A pipe cannot be read again."""

    def __init__(self, stream: IO[str], name: str) -> None:
        self.name, self.text, self.line = name, "", 1
        self._stream = stream

    @property
    def where(self) -> str:
        return f"{self.name}, line {self.line}"

    def grow(self) -> bool:
        more = self._stream.read(max(PIECE, len(self.text)))
        if "\0" in more:
            raise UnicodeError("it holds a zero byte")
        self.text += more
        return bool(more)

    def take(self, count: int) -> str:
        taken, self.text = self.text[:count], self.text[count:]
        self.line += taken.count("\n")
        return taken

    def after_space(self, start: int = 0) -> int:
        while True:
            space = _SPACE.match(self.text, start)
            assert space
            if space.end() < min(len(self.text), LONGEST_RECORD) or not self._can_grow():
                return space.end()

    def next_mark(self) -> str:
        self.take(self.after_space())
        return self.text[:1]

    def value(self, start: int = 0) -> tuple[Any, int | None]:
        """The JSON value at `start` and its end. Of one too long to hold, what fits and no end."""
        while True:
            try:
                return _DECODER.raw_decode(self.text, start)
            except json.JSONDecodeError:
                if self._can_grow():
                    continue
                if len(self.text) < LONGEST_RECORD:
                    raise
            jiter = extras.require("jiter", "a very long record")
            return jiter.from_json(self.text[start:].encode(), partial_mode="trailing-strings"), None

    def next_line(self, longest: int) -> str:
        while "\n" not in self.text and len(self.text) < longest and self.grow():
            pass
        return self.take(min(self.text.find("\n") + 1 or longest, longest))

    def _can_grow(self) -> bool:
        return len(self.text) < LONGEST_RECORD and self.grow()


def too_long(where: str) -> SourceError:
    return SourceError(
        f"{where} is a record of over {LONGEST_RECORD:,} characters, of which only the start is read, and "
        "more is needed; split it into shorter records, or ask for fewer tokens"
    )


def looks_like_json(window: Window, *, any_fields: bool) -> bool:
    """Prose may start with a bracket too, so a whole first record must be there, and no prose after it."""
    start = window.after_space()
    in_array = window.text[start : start + 1] == "["
    if in_array:
        start = window.after_space(start + 1)
    if not window.text.startswith(("{", "[", '"') if in_array else "{", start):
        return False
    try:
        first, end = window.value(start)
    except (ValueError, RecursionError):
        return False
    if end is not None:
        end = window.after_space(end)
        if window.text[end : end + 1] not in (",]" if in_array else ',{["'):
            return False
    if isinstance(first, dict):
        return any_fields or is_turn(first) or not KNOWN_FIELDS.isdisjoint(map(field_name, first))
    return any_fields or (isinstance(first, list) and any(map(is_turn, first)))


def json_rows(window: Window) -> Rows:
    """Values one after another, on a line each or not. An array gives its items, unless it is one chat."""
    try:
        while mark := window.next_mark():
            if mark == "[" and not _opens_chat(window):
                yield from _items(window)
            else:
                yield from _row(window, window.where)
            if window.next_mark() == ",":
                window.take(1)
    except ValueError as error:
        if isinstance(error, UnicodeError):
            raise
        cause = str(error)
        if isinstance(error, json.JSONDecodeError):
            cause = f"{error.msg.removesuffix(' at')} at line {window.line + error.lineno - 1}"
        raise SourceError(
            f"{window.where} is not a JSON value ({cause}); mend it, or name the file .txt if it is prose"
        ) from error


def _opens_chat(window: Window) -> bool:
    start = window.after_space(1)
    return window.text.startswith("{", start) and is_turn(window.value(start)[0])


def _items(window: Window) -> Rows:
    window.take(1)
    number = 0
    while window.next_mark() != "]":
        number += 1
        yield from _row(window, f"{window.where}, item {number}")
        if window.next_mark() == ",":
            window.take(1)
    window.take(1)


def _row(window: Window, where: str) -> Rows:
    value, end = window.value()
    window.take(end or len(window.text))
    yield value, where
    if end is None:
        raise too_long(where)


def find_header(start: str, rows: int = _TITLE_ROWS) -> tuple[str, int] | None:
    """The delimiter and the line of a header that names a field which we know."""
    for number, line in enumerate(start[:PIECE].split("\n")[:rows]):
        splits = {
            mark: next(csv.reader([line], delimiter=mark, skipinitialspace=True), []) for mark in _DELIMITERS
        }
        for mark in sorted(splits, key=lambda mark: -len(splits[mark])):
            if _are_names(splits[mark]) and not KNOWN_FIELDS.isdisjoint(map(field_name, splits[mark])):
                return mark, number
    return None


def _are_names(cells: list[str]) -> bool:
    return all(len(cell) <= 40 and len(cell.split()) <= 3 for cell in cells)


def csv_rows(window: Window, delimiter: str, ctx: Context) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_RECORD))
    found = find_header(window.text)
    if found:
        delimiter, skipped = found
        for _ in range(skipped):
            title = window.next_line(PIECE).strip(_DELIMITERS + ' \n"')
            if title and title != "sep=":
                ctx.note(f"{window.name}: {title[:40]!r} stands above the header, and is not used")
    else:
        first = window.text.lstrip().partition("\n")[0]
        delimiter = max(delimiter + _DELIMITERS, key=first.count) if _is_table(first) else delimiter
    header = window.text.lstrip().partition("\n")[0]
    rows = _cells(window, delimiter, spaced=f"{delimiter} " in header and bool(found))
    names, where = next(rows, ([], ""))
    if not found and len(names) == 1:
        # Its first row may be a header or a text, so it is kept.
        yield names[0], where
    elif not _are_names(names):
        raise SourceError(
            f'{where} is no header; add a first line that names the columns, one of them "text"'
        )
    names = [name.strip() or f"column {number}" for number, name in enumerate(names, 1)]
    if len(set(names)) < len(names):
        raise SourceError(f"{where} names a column twice; rename one")
    for cells, where in rows:
        if len(names) == 1:
            cells = [delimiter.join(cells)]
        if any(cell.strip() for cell in cells[len(names) :]):
            raise SourceError(
                f"{where} has {len(cells)} cells, and the header {len(names)}; "
                f"put quotes around each text that holds {delimiter!r}"
            )
        if cells != names:
            yield dict(zip(names, cells, strict=False)), where


def _is_table(line: str) -> bool:
    return _are_names(re.split(f"[{_DELIMITERS}]", line))


def _cells(window: Window, delimiter: str, *, spaced: bool) -> Iterator[tuple[list[str], str]]:
    room = LONGEST_RECORD
    held: list[str] = []

    def lines() -> Iterator[str]:
        nonlocal room
        while room and (line := window.next_line(room)):
            room -= len(line)
            held.append(line)
            yield line

    where = window.where
    with reported_as(SourceError, csv.Error, about=f"{window.name} is not CSV"):
        for cells in csv.reader(lines(), delimiter=delimiter, skipinitialspace=spaced):
            rows = [cells]
            if room and (len(held) > 1 or delimiter == "\t") and not _is_well_quoted(held, delimiter, spaced):
                if delimiter != "\t":
                    raise SourceError(
                        f"{where} opens a quote that runs on into the next lines; close it, "
                        'and write each " inside a cell as ""'
                    )
                # Most tab-separated files quote nothing, so their quotation marks belong to the text.
                rows = [line.removesuffix("\n").split("\t") for line in held]
            yield from ((row, where) for row in rows if any(cell.strip() for cell in row))
            if not room:
                raise too_long(where)
            room, where = LONGEST_RECORD, window.where
            held.clear()


def _is_well_quoted(lines: list[str], delimiter: str, spaced: bool) -> bool:
    try:
        list(csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True))
    except csv.Error:
        return False
    return True


def arrow_rows(file: IO[bytes], name: str, *, parquet: bool) -> Rows:
    """Parquet, or the Arrow stream that the datasets library saves."""
    arrow = extras.require("pyarrow", f"reading {name}")
    damaged = reported_as(SourceError, arrow.ArrowException, about=f"{name} is damaged or cut short")
    with ExitStack() as stack, damaged:
        if parquet and not file.seekable():
            # Its index is at its end.
            pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(pipe, file)
        if parquet:
            reader = extras.require("pyarrow.parquet", name).ParquetFile
            batches = reader(file, buffer_size=PIECE, pre_buffer=False).iter_batches(16, use_threads=False)
        else:
            batches = arrow.ipc.open_stream(file)
        rows = (batch.slice(index, 1).to_pylist()[0] for batch in batches for index in range(len(batch)))
        for number, row in enumerate(rows, 1):
            yield row, f"{name}, row {number}"
