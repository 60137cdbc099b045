import bz2
import csv
import gzip
import io
import json
import lzma
import os
import struct
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from ggufsmith.errors import GgufsmithError, SourceError
from ggufsmith.gguf_io.imatrix_files import write_imatrix
from ggufsmith.runner.texts import rows, sources
from ggufsmith.runner.texts.records import Chat, Document, Plain
from ggufsmith.runner.texts.sources import open_text
from support.opening import noting

TEXTS = ['One, "two";\nthree.', "Vier fünf 六.", "Seven\teight."]
ROWS = [{"id": str(number), "text": text} for number, text in enumerate(TEXTS)]
LINES = "\n".join(map(json.dumps, ROWS)).encode()
ASKED = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}]
SYSTEM = {"role": "system", "content": "Be brief."}


def read(source, notes=None):
    records = open_text(source, noting(notes))
    return [record.messages if isinstance(record, Chat) else record.text for record in records]


def as_csv(records=ROWS, **dialect):
    file = io.StringIO()
    writer = csv.DictWriter(file, list(records[0]), **dialect)
    writer.writeheader()
    writer.writerows(records)
    return file.getvalue()


def as_parquet(records=ROWS):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file, row_group_size=2)
    return file.getvalue()


def as_arrow():
    file, table = io.BytesIO(), pyarrow.Table.from_pylist(ROWS)
    with pyarrow.ipc.new_stream(file, table.schema) as writer:
        writer.write_table(table)
    return file.getvalue()


FILES = {
    "lines.jsonl": LINES,
    "array.json": json.dumps(ROWS, indent=2).encode("utf-16"),
    "array.txt": json.dumps(ROWS).encode("utf-8-sig"),
    "strings.json": json.dumps(TEXTS).encode(),
    "indented.json": "\n".join(json.dumps(row, indent=1) for row in ROWS).encode(),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}).encode(),
    "commas.csv": as_csv().encode(),
    "semicolons.csv": as_csv(delimiter=";").encode("utf-8-sig"),
    "spaced.csv": as_csv(quoting=csv.QUOTE_ALL).replace('","', '", "').encode(),
    "tabs.tsv": as_csv(delimiter="\t").encode("utf-16"),
    "rows.parquet": as_parquet(),
    "rows.arrow": as_arrow(),
    "lines.jsonl.gz": gzip.compress(LINES),
    "commas.csv.bz2": bz2.compress(as_csv().encode()),
    "rows.parquet.xz": lzma.compress(as_parquet()),
}


@pytest.mark.parametrize("through_pipe", [False, True])
@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_texts(name, through_pipe, tmp_path):
    path = tmp_path / ("pipe" if through_pipe else name)
    if through_pipe:
        os.mkfifo(path)
        threading.Thread(target=path.write_bytes, args=[FILES[name]], daemon=True).start()
    else:
        path.write_bytes(FILES[name])
    notes = []
    assert (read(path, notes), notes) == (TEXTS, [])


@pytest.mark.parametrize(
    "prose",
    ["[1] A source.", '{"text": "a"} is a record.', "{ braces }", '["a", "b"', "text, and more\nx, y"],
)
def test_prose_that_starts_like_data_stays_plain(prose, tmp_path):
    (tmp_path / "a.txt").write_text(prose, encoding="utf-8")
    assert list(open_text(tmp_path / "a.txt", noting(None))) == [Plain(prose, str(tmp_path / "a.txt"))]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "Why?", "completion": "So."}, ASKED),
        ({"Question": "Why?", "Answer": "So.", "score": 3}, ASKED),
        ({"prompt": ASKED[:1], "completion": ASKED[1:]}, ASKED),
        ({"prompt": "Why?", "chosen": ASKED}, ASKED),
        ({"instruction": "Why?", "input": "", "output": "So.", "system": "Be brief."}, [SYSTEM, *ASKED]),
        ({"instruction": "Why?", "output": "So.", "history": [["Why?", "So."]]}, 2 * ASKED),
        (
            {"instruction": "A", "input": "B", "output": "So."},
            [{"role": "user", "content": "A\n\nB"}, ASKED[1]],
        ),
        ({"system": "Be brief.", "conversations": [{"from": "human", "value": "Why?"}]}, [SYSTEM, ASKED[0]]),
        ({"messages": json.dumps(ASKED), "text": None}, ASKED),
        ({"messages": str(ASKED)}, ASKED),
        ([{"role": "user", "content": [{"type": "text", "text": "Why?"}]}], ASKED[:1]),
        ({"lyrics": "La la.", "song_id": "a1"}, "La la."),
    ],
)
def test_shapes_of_records(row, expected):
    notes = []
    assert (read([row], notes), notes) == ([expected], [])


def test_a_list_of_messages_is_one_chat(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(ASKED, indent=1), encoding="utf-8")
    assert read(tmp_path / "a.json") == read(ASKED) == read(iter([ASKED])) == [ASKED]


def test_unused_words_are_noted_once():
    notes = []
    assert read(3 * [{"text": "Title. Body.", "title": "Title.", "summary": "Short."}], notes)
    assert notes == ['the given text: the words in the field "summary" are not used']


def test_a_folder_gives_its_files_in_order(tmp_path):
    (tmp_path / "a").mkdir()
    for name, content in {
        "a/b.txt": b"First.",
        "c.jsonl": LINES,
        "README.md": b"About.",
        ".x": b"\0",
    }.items():
        (tmp_path / name).write_bytes(content)
    notes = []
    assert read(tmp_path, notes) == ["First.", *TEXTS]
    assert "README.md" in notes[0]
    assert isinstance(next(iter(open_text(tmp_path, noting(None)))), Document)


@pytest.mark.parametrize(
    ("name", "start"),
    [("a.jsonl", '{"text": "'), ("a.json", '[{"text": "'), ("a.csv", 'text\n"'), ("a.txt", "")],
)
def test_a_record_of_any_length_takes_bounded_memory(name, start, tmp_path, monkeypatch):
    for module in (rows, sources):
        monkeypatch.setattr(module, "LONGEST_RECORD", 1 << 17)
    (tmp_path / name).write_text(start + "word " * 2_000_000, encoding="utf-8")
    tracemalloc.start()
    records = iter(open_text(tmp_path / name, noting(None)))
    first, peak = next(records), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert first.text.startswith("word " * 10_000)
    assert peak < 3_000_000
    if start:
        with pytest.raises(SourceError, match="only the start is read"):
            next(records)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1\noid sha256:4d\n", "git-lfs pointer"),
        ("a.dat", struct.pack("<ii19sii", 1, 19, b"blk.0.attn_q.weight", 1, 0), "an importance matrix"),
        ("a.gz", gzip.compress(LINES)[:-12], "cannot read the text"),
        ("a.parquet", as_parquet()[:-20], "damaged or cut short"),
        ("a.json", json.dumps(ROWS).encode()[:-1], "not a JSON value"),
        ("a.json", b"[]", "is empty"),
        ("a.json", b"[[1, 2, 3]]", "must be a string"),
        ("a.json", b"[" * 100_000, "cannot read the text"),
        ("a.csv", b"id,text\n1,One, two\n", "line 2 has 3 cells"),
        ("a.csv", b'id,text\n1,"One\n2,Two\n', "line 2 opens a quote"),
        ("a.csv", b'id,text\n1,"One\n2,"Two"\n', "line 2 opens a quote"),
        ("a.csv", b"text,text\na,b\n", "names a column twice"),
        ("a.csv", b"en,de\nA cat.,Eine Katze.\n", "fields en, de"),
        ("a.pdf", b"%PDF-1.7\n", "a PDF"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_named(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(SourceError, match=message):
        read(tmp_path / name)


def test_an_importance_matrix_is_named(tmp_path):
    entries = {"output.weight": (np.ones((1, 4), np.float32), np.ones(1, np.int64))}
    write_imatrix(tmp_path / "a.gguf", entries, datasets=["a"], chunks=1, chunk_size=4)
    with pytest.raises(SourceError, match="an importance matrix"):
        read(tmp_path / "a.gguf")


def test_names_and_texts_are_not_taken_for_each_other():
    for source, message in (
        ("One.\nTwo.", "in a list"),
        ([__file__], "give Path"),
        ({"train": []}, "one split"),
    ):
        with pytest.raises(GgufsmithError, match=message):
            read(source)
    assert read([Path(__file__)]) == [Path(__file__).read_text(encoding="utf-8")]


def test_quotation_marks_in_an_unquoted_tsv_are_text(tmp_path):
    texts = ['"Hello," she said.', '"A speech begins', "and goes on,", 'with a "word" in it.', '"Unclosed']
    (path := tmp_path / "a.tsv").write_text("text\tid\n" + "".join(f"{text}\t7\n" for text in texts))
    assert read(path) == texts


def test_what_a_run_keeps_in_the_folder_is_no_part_of_its_text(tmp_path):
    (tmp_path / "m.gguf.calibration").mkdir()
    for name in ("a.txt", "m.gguf.partial", "m.gguf.calibration/survey.json", "m.recipe.toml"):
        (tmp_path / name).write_text(name)
    assert read(tmp_path) == ["a.txt"]
