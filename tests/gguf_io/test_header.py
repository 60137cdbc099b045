"""The header codec against gguf's own writer and reader."""

import random
import struct

import gguf
import numpy as np
import pytest

from ggufsmith.errors import GgufsmithError, SourceError, UnsupportedError
from ggufsmith.gguf_io.header import TensorInfo, encode_header, lay_out, read_header, type_name
from ggufsmith.gguf_io.header.values import plain

T = gguf.GGUFValueType
SCALARS = {
    "u8": (np.uint8(200), T.UINT8),
    "i8": (np.int8(-100), T.INT8),
    "u16": (np.uint16(60000), T.UINT16),
    "i16": (np.int16(-30000), T.INT16),
    "u32": (4_000_000_000, T.UINT32),
    "i32": (np.int32(-7), T.INT32),
    "f32": (1e-5, T.FLOAT32),
    "bool": (True, T.BOOL),
    "u64": (np.uint64(2**63 + 1), T.UINT64),
    "i64": (np.int64(-(2**62)), T.INT64),
    "f64": (np.float64(0.1), T.FLOAT64),
    "str": ("naïve 你好", T.STRING),
}
METADATA = {
    "general.architecture": "llama",
    **{name: value for name, (value, _) in SCALARS.items()},
    "str[]": ["a", "", "🚀"],
    "i32[]": np.array([1, -2, 3], np.int32),
    "f32[]": np.array([0.5, -1], np.float32),
    "bool[]": np.array([True, False]),
}
TENSORS = [("a", (3,), "f32"), ("b", (2, 3, 5), "f16")]


def write(path, metadata=METADATA, infos=None, big_endian=False):
    laid, size = lay_out(TENSORS, 32)
    path.write_bytes(encode_header(metadata, laid if infos is None else infos, big_endian) + bytes(size))
    return path


@pytest.mark.parametrize("big_endian", [False, True])
def test_bytes_equal_ggufs_and_read_back(tmp_path, big_endian):
    order = gguf.GGUFEndian.BIG if big_endian else gguf.GGUFEndian.LITTLE
    writer = gguf.GGUFWriter(tmp_path / "theirs.gguf", "llama", endianess=order)
    for name, (value, kind) in SCALARS.items():
        writer.add_key_value(name, value, kind)
    for name in ("str[]", "i32[]", "f32[]", "bool[]"):
        writer.add_array(name, plain(METADATA[name]))
    writer.add_tensor("a", np.zeros(3, np.float32))
    writer.add_tensor("b", np.zeros((2, 3, 5), np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    theirs = (tmp_path / "theirs.gguf").read_bytes()
    assert write(tmp_path / "ours.gguf", big_endian=big_endian).read_bytes() == theirs

    header = read_header(tmp_path / "theirs.gguf")
    assert header.big_endian == big_endian
    assert [info[:3] for info in header.tensors] == TENSORS
    for key in list(METADATA)[1:]:
        assert type_name(header.metadata[key]) == key
        assert plain(header.metadata[key]) == plain(METADATA[key])
    assert encode_header(header.metadata, header.tensors, big_endian) == theirs[: header.data_offset]


def test_empty_values_and_raw_bytes_survive(tmp_path):
    metadata = {"s": "", "l": [], "a": np.zeros(0, np.int16), "raw": ["\udcff\udc80x"]}
    path = write(tmp_path / "m.gguf", metadata)
    assert b"\xff\x80x" in path.read_bytes()
    found = read_header(path).metadata
    assert {key: plain(value) for key, value in found.items()} == {**metadata, "a": []}
    assert type_name(found["a"]) == "i16[]"


def test_a_vocabulary_larger_than_one_read(tmp_path):
    tokens = [f"Ġt{number}" * (number % 5) for number in range(40_000)]
    assert read_header(write(tmp_path / "m.gguf", {"tokens": tokens})).metadata["tokens"] == tokens


def test_unwritable_entries_are_listed_together():
    metadata = {"negative": -1, "huge": 1e39, "half": "\ud800", "numbers": [1], "grid": np.zeros((2, 2))}
    infos = [TensorInfo("n" * 63, (1,), "f32", 0), TensorInfo("é" * 32, (1,), "f32", 32)]
    with pytest.raises(UnsupportedError) as caught:
        encode_header(metadata, infos)
    assert [problem.split("'")[1] for problem in caught.value.problems] == [*metadata, "é" * 32]


@pytest.mark.parametrize(
    ("infos", "message"),
    [
        ([("a", (8,), "f32", 0), ("a", (8,), "f32", 32)], "twice"),
        ([("a", (16,), "f32", 0), ("b", (8,), "f32", 32)], "overlaps"),
        ([("a", (8,), "f32", 4)], "not aligned"),
        ([("a", (2**60, 2**60), "f32", 0)], "its tensors need"),
        ([("a", (2**60, 0), "f32", 0)], "no elements"),
        ([("a", (33,), "q4_0", 0)], "blocks do not fill"),
    ],
)
def test_impossible_tensors_are_refused(tmp_path, infos, message):
    with pytest.raises(SourceError, match=message):
        read_header(write(tmp_path / "m.gguf", infos=[TensorInfo(*info) for info in infos]))


def one_key(value, key=b"k"):
    return b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, len(key)) + key + value


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "it is empty"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (b"PK\3\4 a zip file", "not a GGUF"),
        (b"GGUF" + struct.pack("<IQQ", 4, 0, 0), "version 4"),
        (b"GGUF" + struct.pack("<IQQ", 3, 2**40, 0), "the limit is"),
        (one_key(struct.pack("<IQ", 8, 2**62)), "inside its header"),
        (one_key(struct.pack("<IIQ", 9, 8, 2**62)), "strings"),
        (one_key(struct.pack("<IIQ", 9, 6, 2**62)), "inside its header"),
        (one_key(struct.pack("<IIQ", 9, 9, 1)), "nested"),
        (one_key(struct.pack("<I", 13)), "unknown value type"),
        (one_key(struct.pack("<II", 4, 24), b"general.alignment"), "power of two"),
    ],
)
def test_foreign_and_absurd_files_are_refused(tmp_path, content, message):
    (tmp_path / "m.gguf").write_bytes(content)
    with pytest.raises(GgufsmithError, match=rf"m\.gguf.*{message}"):
        read_header(tmp_path / "m.gguf")


def test_every_truncation_is_refused(tmp_path):
    whole = write(tmp_path / "m.gguf").read_bytes()
    header = read_header(tmp_path / "m.gguf")
    for size in range(header.data_offset + header.tensors[-1].offset + header.tensors[-1].nbytes):
        (tmp_path / "m.gguf").write_bytes(whole[:size])
        with pytest.raises(SourceError):
            read_header(tmp_path / "m.gguf")


def test_changed_bytes_are_refused_or_written_back(tmp_path):
    whole = write(tmp_path / "m.gguf").read_bytes()
    generator = random.Random(0)
    refused = 0
    for _ in range(600):
        changed = bytearray(whole)
        changed[generator.randrange(len(whole))] = generator.randrange(256)
        (tmp_path / "m.gguf").write_bytes(changed)
        try:
            header = read_header(tmp_path / "m.gguf")
        except GgufsmithError:
            refused += 1
        else:
            assert len(encode_header(header.metadata, header.tensors)) == header.data_offset
    assert 100 < refused < 600
