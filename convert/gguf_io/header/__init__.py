"""The GGUF header codec. gguf's own is too slow to open a vocabulary and cannot tell a header's size."""

from ggufsmith.gguf_io.header.decoding import read_header
from ggufsmith.gguf_io.header.encoding import encode_header
from ggufsmith.gguf_io.header.structure import Header, TensorInfo, alignment_of, lay_out, padded
from ggufsmith.gguf_io.header.values import Metadata, MetaValue, type_name

__all__ = [
    "Header",
    "MetaValue",
    "Metadata",
    "TensorInfo",
    "alignment_of",
    "encode_header",
    "lay_out",
    "padded",
    "read_header",
    "type_name",
]
