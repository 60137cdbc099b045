"""Opening GGUF files that other programs wrote, whole or split."""

import pickle

import gguf
import numpy as np
import pytest

from ggufsmith.base.scratch import Scratch
from ggufsmith.errors import SourceError, UnsupportedError
from ggufsmith.gguf_io.header import encode_header, lay_out
from ggufsmith.quant import q8align
from ggufsmith.source.gguf_file import open_gguf

Q8_0 = gguf.GGMLQuantizationType.Q8_0
VALUES = np.random.default_rng(0).normal(size=(3, 4, 64)).astype(np.float32)


def written_by_gguf(path, **options):
    writer = gguf.GGUFWriter(path, "anything", **options)
    writer.add_tensor("wide", VALUES)
    writer.add_tensor("half", VALUES.astype(np.float16))
    writer.add_tensor("blocks", gguf.quantize(VALUES, Q8_0), raw_dtype=Q8_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return sorted(path.parent.glob("*.gguf"))


def rows(tensor, start=0, stop=12):
    return tensor.read(start, stop, Scratch())


@pytest.mark.parametrize("options", [{}, {"split_max_tensors": 1, "small_first_shard": True}])
def test_any_part_opens_the_whole_model(tmp_path, options):
    paths = written_by_gguf(tmp_path / "m.gguf", **options)
    opened = pickle.loads(pickle.dumps(open_gguf(paths[-1])))
    assert opened.paths == tuple(paths)
    assert opened.metadata == {"general.architecture": "anything"}
    flat = VALUES.reshape(12, 64)
    assert np.array_equal(rows(opened.tensors["wide"], 3, 9), flat[3:9])
    assert np.array_equal(rows(opened.tensors["half"]), flat.astype(np.float16))
    assert np.array_equal(rows(opened.tensors["blocks"]), gguf.dequantize(gguf.quantize(flat, Q8_0), Q8_0))


def test_big_endian_floats_are_swapped_and_blocks_refused(tmp_path):
    (path,) = written_by_gguf(tmp_path / "m.gguf", endianess=gguf.GGUFEndian.BIG)
    tensors = open_gguf(path).tensors
    assert np.array_equal(rows(tensors["half"]), VALUES.reshape(12, 64).astype(np.float16))
    with pytest.raises(UnsupportedError, match="big-endian"):
        rows(tensors["blocks"])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda paths: paths[1].unlink(), "00002-of-00003.gguf is missing"),
        (lambda paths: paths[1].write_bytes(paths[2].read_bytes()), "split.no = 2"),
        (lambda paths: paths.insert(0, paths[0].rename(paths[0].with_name("x.gguf"))), "found by name"),
    ],
)
def test_parts_that_do_not_belong_together_are_refused(tmp_path, spoil, message):
    paths = written_by_gguf(tmp_path / "m.gguf", split_max_tensors=1)
    spoil(paths)
    with pytest.raises(SourceError, match=message):
        open_gguf(paths[0])


def planes_file(path, planes, **metadata):
    tensors = [
        (name, plane.shape, f"{plane.dtype.kind}{8 * plane.itemsize}") for name, plane in planes.items()
    ]
    header = encode_header({**q8align.METADATA, **metadata}, lay_out(tensors, 64)[0])
    path.write_bytes(header + b"".join(plane.tobytes() for plane in planes.values()))
    return path


def test_q8align_planes_are_one_tensor(tmp_path):
    planes = dict(zip(q8align.plane_names("w"), q8align.pack(VALUES), strict=True))
    ((name, tensor),) = open_gguf(planes_file(tmp_path / "m.gguf", planes)).tensors.items()
    assert (name, tensor.type, tensor.shape) == ("w", "q8align", VALUES.shape)
    np.testing.assert_allclose(rows(tensor, 3, 7), VALUES.reshape(12, 64)[3:7], atol=0.02)


def test_broken_or_later_q8align_is_refused(tmp_path):
    names = q8align.plane_names("w")
    values, scales = q8align.pack(VALUES)
    with pytest.raises(SourceError, match="lacks one of its two"):
        open_gguf(planes_file(tmp_path / "m.gguf", {names[0]: values}))
    with pytest.raises(SourceError, match="scales of shape"):
        open_gguf(planes_file(tmp_path / "m.gguf", {names[0]: values, names[1]: scales[:2]}))
    with pytest.raises(UnsupportedError, match="version 2"):
        open_gguf(planes_file(tmp_path / "m.gguf", {}, **{q8align.VERSION_KEY: 2}))
