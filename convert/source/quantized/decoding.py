"""Turns whatever a checkpoint stores into float tensors under their usual names."""

from collections.abc import Mapping
from typing import Any

from ggufsmith.errors import SourceError
from ggufsmith.source.elements import PLAIN_FLOATS
from ggufsmith.source.files import Files
from ggufsmith.source.quantized.fp8 import decode_fp8
from ggufsmith.source.stored import Stored


def decode_tensors(
    stored: Mapping[str, Stored], config: Mapping[str, Any], files: Files, notes: list[str]
) -> dict[str, Stored]:
    tensors = dict(stored)
    decode_fp8(tensors, config.get("quantization_config") or {})
    if odd := [name for name, tensor in tensors.items() if tensor.dtype not in PLAIN_FLOATS]:
        raise SourceError(f"tensor {odd[0]} holds {tensors[odd[0]].dtype}, and nothing says how to decode it")
    return tensors
