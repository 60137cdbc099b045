"""What some publishers' FP8 checkpoints hold beside plain blocks of FP8."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ggufsmith.base.scratch import Scratch
from ggufsmith.source.elements import FP8, Floats
from ggufsmith.source.quantized.fp4 import Fp4Values, Mxfp4Tensor
from ggufsmith.source.quantized.weight_parts import blocks_in, is_count, weights_with
from ggufsmith.source.raw import read_floats
from ggufsmith.source.stored import Span, Stored

_BYTES = ("i8", "u8")
_SCALE = ".weight_scale_inv"


def name_scales(tensors: dict[str, Stored]) -> None:
    """DeepSeek-V4 calls a weight's scales `scale`."""
    for parts in weights_with(tensors, ".scale"):
        weight = tensors.get(f"{parts.prefix}.weight")
        if weight is not None and weight.dtype in (*FP8, *_BYTES):
            parts.put(_SCALE, parts.take(".scale"))


def decode_packed_experts(tensors: dict[str, Stored]) -> None:
    """MXFP4 under the weight's own name: two values a byte, and a power of two for each 32."""
    for parts in weights_with(tensors, _SCALE):
        packed = tensors.get(f"{parts.prefix}.weight")
        if packed is not None and packed.dtype in _BYTES:
            rows, half = parts.take(".weight", shape=(None, None)).shape
            exponents = parts.take(_SCALE, ("u8", "f8_e8m0"), (rows, blocks_in(half, 16)))
            values = Fp4Values(packed, (rows, 2 * half))
            parts.put(".weight", Mxfp4Tensor(values, exponents, parts.prefix + _SCALE))


class _RowScales(Stored):
    """For each row of a weight, the line of scales that it takes from several grids laid end to end."""

    dtype = "f32"

    def __init__(self, grids: tuple[Stored, ...], lines: list[int]) -> None:
        self.shape = (len(lines), grids[0].shape[1])
        self._grids = grids
        self._lines = lines

    def read(self, start: int, stop: int, scratch: Scratch) -> Floats:
        whole = np.concatenate([read_floats(grid, 0, grid.shape[0], scratch) for grid in self._grids])
        return whole[self._lines[start:stop]]

    def spans(self, start: int, stop: int) -> Iterator[Span]:
        return (span for grid in self._grids for span in grid.spans(0, grid.shape[0]))


def part_fused_heads(tensors: dict[str, Stored], settings: Mapping[str, Any], block: int) -> None:
    """MiMo-V2 quantizes each KV head's key rows and value rows as one matrix, and then parts them.

    A block that holds rows of both has its scales among the keys'. The result has scales for every row.
    """
    heads = settings.get("num_key_value_heads")
    for parts in weights_with(tensors, f".k_proj{_SCALE}"):
        names = [f"{parts.prefix}.{part}_proj{end}" for end in (".weight", _SCALE) for part in "kv"]
        found = [tensors[name] for name in names if name in tensors and len(tensors[name].shape) == 2]
        if len(found) < len(names) or not is_count(heads) or any(each.shape[0] % heads for each in found):
            continue
        keys, values, key_lines, value_lines = (each.shape[0] // heads for each in found)
        is_plain = found[2].shape[0] == blocks_in(heads * keys, block)
        lines = (blocks_in(keys, block), blocks_in(keys + values, block))
        if (
            is_plain
            or lines != (key_lines, key_lines + value_lines)
            or found[2].shape[1] != found[3].shape[1]
        ):
            continue
        line = np.arange(keys + values) // block
        head = np.arange(heads)[:, None]
        among_values = heads * key_lines + head * value_lines + line - key_lines
        chosen = np.where(line < key_lines, head * key_lines + line, among_values)
        for name, rows in zip(names[2:], np.split(chosen, [keys], 1), strict=True):
            tensors[name] = _RowScales((found[2], found[3]), rows.ravel().tolist())
