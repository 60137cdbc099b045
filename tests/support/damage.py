"""Plants faults in copies of GGUF files."""

import shutil

import numpy as np

from ggufsmith.gguf_io.header import encode_header, lay_out, padded, read_header
from ggufsmith.quant import formats


def mapped(path, name):
    """A tensor's bytes in the file itself, as [matrices, rows, blocks, bytes]."""
    header = read_header(path)
    (info,) = (info for info in header.tensors if info.name == name)
    format = formats.FORMATS[info.type]
    *_, rows, columns = (1, *info.shape)
    raw = np.memmap(path, np.uint8, "r+", header.data_offset + info.offset, (info.nbytes,))
    return raw.reshape(-1, rows, columns // format.block, format.block_bytes)


def with_bytes_changed(source, target, name, change):
    shutil.copyfile(source, target)
    blocks = mapped(target, name)
    change(blocks)
    blocks.flush()
    return target


def swap_experts(blocks):
    blocks[[2, 10]] = blocks[[10, 2]]


def rewritten(source, target, metadata=None, tensors=None):
    """A copy with keys set (None removes one), and with tensors copied from others (None removes one)."""
    header = read_header(source)
    content = source.read_bytes()[header.data_offset :]
    keys = {key: value for key, value in (header.metadata | (metadata or {})).items() if value is not None}
    infos = {info.name: info for info in header.tensors}
    origins = {name: name for name in infos} | (tensors or {})
    chosen = {name: infos[origin] for name, origin in origins.items() if origin is not None}
    laid, _ = lay_out([(name, info.shape, info.type) for name, info in chosen.items()], header.alignment)
    data = (
        content[info.offset : info.offset + padded(info.nbytes, header.alignment)] for info in chosen.values()
    )
    target.write_bytes(encode_header(keys, laid) + b"".join(data))
    return target
