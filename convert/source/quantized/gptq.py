"""GPTQ and AWQ. Both store a weight transposed, as `qweight`, `qzeros` and `scales`."""

import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import closing
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggufsmith.errors import UnsupportedError
from ggufsmith.source.elements import PLAIN_FLOATS
from ggufsmith.source.quantized.bits import Codes, PackedInColumns, PackedInRows
from ggufsmith.source.quantized.scaled import Grid, IndexedGrid, ScaledTensor, integer_tensor
from ggufsmith.source.quantized.weight_parts import Parts, blocks_in, is_count, weights_with
from ggufsmith.source.raw import read_many, transposed
from ggufsmith.source.stored import Stored

_WORDS = ("i32", "u32")
# Which nibble of a word holds each of AWQ's eight codes.
_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)


class _ZerosLessOne(PackedInColumns):
    """GPTQ's first format stores each zero less one, and a zero of 0 borrows from its neighbour."""

    __slots__ = ()

    def _unpack(self, words: NDArray[Any]) -> Codes:
        largest = (1 << self._bits) - 1
        if 32 % self._bits:
            return (super()._unpack(words) + np.uint8(1)) & np.uint8(largest)
        return super()._unpack(words.view(np.uint32) + np.uint32(0xFFFFFFFF // largest))


class _AwqCodes(PackedInColumns):
    __slots__ = ()

    def _unpack(self, words: NDArray[Any]) -> Codes:
        codes = np.empty((len(words), 8, words.shape[1]), np.uint8)
        for row, nibble in enumerate(_AWQ_NIBBLES):
            np.copyto(codes[:, row], words >> 4 * nibble, casting="unsafe")
        codes &= 15
        return codes.reshape(-1, words.shape[1])


def decode_gptq(tensors: dict[str, Stored], settings: Mapping[str, Any]) -> None:
    form = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    if form not in ("gptq", "gptq_v2") or settings.get("is_marlin_format"):
        raise _repacked("GPTQ", "marlin" if form == "gptq" else form, "gptq")
    weights = weights_with(tensors, ".qweight")
    for parts in weights:
        parts.put(
            ".weight", _gptq_weight(parts, settings, _ZerosLessOne if form == "gptq" else PackedInColumns)
        )
    _drop_empty_biases(tensors, weights)


def _gptq_weight(parts: Parts, settings: Mapping[str, Any], zeros_class: type[PackedInColumns]) -> Stored:
    scales = parts.take(".scales", PLAIN_FLOATS, (None, None))
    groups, rows = scales.shape
    zeros = parts.take(".qzeros", _WORDS, (groups, None))
    words = parts.take(".qweight", _WORDS, (None, rows))
    # From the shapes, since `dynamic` in the config gives single layers other widths.
    bits, spare = divmod(zeros.shape[1] * 32, rows)
    if spare or not 2 <= bits <= 8 or not (bits == settings.get("bits", bits) or settings.get("dynamic")):
        raise parts.fault(
            ".qzeros", f"does not hold {rows} zeros of the config's {settings.get('bits')} bits"
        )
    columns = words.shape[0] * 32 // bits
    shape = (rows, columns)
    block = (1, _group_size(parts, settings, columns, groups))
    scale = Grid(transposed(scales), shape, block)
    zero = Grid(zeros_class(transposed(zeros), bits, rows), shape, block)
    reordered = bool(settings.get("desc_act")) and not settings.get("static_groups") and groups > 1
    if reordered or parts.has(".g_idx"):
        index = parts.take(".g_idx", ("i32", "i64"), (columns,))
        scale, zero = (IndexedGrid(grid, shape, index, f"{parts.prefix}.g_idx") for grid in (scale, zero))
    fits = bits == 4 and bool(settings.get("sym", True)) and not reordered
    return integer_tensor(PackedInRows(transposed(words), bits, columns), scale, zero, symmetric_int4=fits)


def decode_awq(tensors: dict[str, Stored], settings: Mapping[str, Any]) -> None:
    form = str(settings.get("version") or settings.get("format") or "gemm").lower()
    if form != "gemm" or settings.get("backend") == "llm-awq":
        raise _repacked("AWQ", "llm-awq" if form == "gemm" else form, "gemm")
    if (bits := settings.get("bits", settings.get("w_bit", 4))) != 4:
        raise UnsupportedError(
            f"AWQ with {bits!r:.20} bits cannot be read; convert from the float checkpoint"
        )
    for parts in weights_with(tensors, ".qweight"):
        words = parts.take(".qweight", _WORDS, (None, None))
        shape = rows, columns = words.shape[1] * 8, words.shape[0]
        scales = parts.take(".scales", PLAIN_FLOATS, (None, rows))
        zeros = parts.take(".qzeros", _WORDS, (scales.shape[0], rows // 8))
        block = (1, _group_size(parts, settings, columns, scales.shape[0]))
        codes = _AwqCodes(transposed(words), 4, rows)
        scale, zero = (
            Grid(transposed(scales), shape, block),
            Grid(_AwqCodes(transposed(zeros), 4, rows), shape, block),
        )
        symmetric = settings.get("zero_point") is False
        weight: ScaledTensor = integer_tensor(codes, scale, zero, symmetric_int4=symmetric)
        parts.put(".weight", weight)


def _group_size(parts: Parts, settings: Mapping[str, Any], columns: int, groups: int) -> int:
    stated = settings.get("group_size", settings.get("q_group_size"))
    if is_count(stated) and blocks_in(columns, stated) == groups:
        return min(int(stated), columns)
    if columns % groups or (is_count(stated) and not settings.get("dynamic")):
        raise parts.fault(
            ".scales", f"has {groups} groups for {columns} columns, with group_size {stated!r:.20}"
        )
    return columns // groups


def _drop_empty_biases(tensors: dict[str, Stored], weights: list[Parts]) -> None:
    """Older AutoGPTQ gave every layer a bias of zeros, also where the model has none."""
    if not all(parts.has(".bias") for parts in weights):
        return
    by_role: defaultdict[str, list[str]] = defaultdict(list)
    for parts in weights:
        by_role[re.sub(r"\.\d+\.", ".", parts.prefix)].append(f"{parts.prefix}.bias")
    for names in by_role.values():
        with closing(read_many([tensors[name] for name in names])) as biases:
            if not any(bias.any() for bias in biases):
                for name in names:
                    del tensors[name]


def _repacked(method: str, form: object, usual: str) -> UnsupportedError:
    return UnsupportedError(
        f"this {method} checkpoint is arranged for one kernel ({form!s:.40}), and only the `{usual}` "
        "arrangement can be read; convert from that or from the float checkpoint"
    )
