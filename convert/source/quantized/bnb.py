"""bitsandbytes: NF4 and FP4, with or without quantized scales, and LLM.int8."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ggufsmith.base.scratch import Scratch
from ggufsmith.base.text import json_object
from ggufsmith.errors import UnsupportedError
from ggufsmith.source.elements import CARRIERS, PLAIN_FLOATS, Floats, nibble_values, to_floats
from ggufsmith.source.quantized.scaled import Grid, ScaledTensor, apply_by_run
from ggufsmith.source.quantized.weight_parts import Parts, blocks_in, is_count, weights_with
from ggufsmith.source.raw import Whole, read_many
from ggufsmith.source.safetensors_header import is_shape
from ggufsmith.source.stored import Span, Stored

_STATES = (".quant_state.bitsandbytes__nf4", ".quant_state.bitsandbytes__fp4")
_LARGEST_BLOCK = 4096


class _Scales:
    """A scale for each block of the flattened weight. Nested ones are quantized in their turn."""

    def __init__(self, parts: Parts, state: Mapping[str, Any], count: int) -> None:
        nested = "nested_blocksize" in state
        self._wholes = [Whole(parts.take(".absmax", ("u8",) if nested else PLAIN_FLOATS, (count,)))]
        if nested:
            self._block, self._offset = state["nested_blocksize"], state.get("nested_offset")
            if not is_count(self._block) or not isinstance(self._offset, float):
                raise parts.fault(".quant_state", "has an impossible nested_blocksize or nested_offset")
            self._wholes.append(Whole(parts.take(".nested_quant_map", PLAIN_FLOATS, (256,))))
            self._wholes.append(
                Whole(parts.take(".nested_absmax", PLAIN_FLOATS, (blocks_in(count, self._block),)))
            )

    def read(self, first: int, last: int, scratch: Scratch) -> Floats:
        own, *nested = self._wholes
        part = own.array()[:, first:last]
        if not nested:
            return to_floats(part, own.stored.dtype, scratch).reshape(-1)
        table, outer = (_floats(whole, scratch) for whole in nested)
        with np.errstate(all="ignore"):
            scales: Floats = table[part[0]] * outer[np.arange(first, last) // self._block] + np.float32(
                self._offset
            )
        return scales

    def spans(self, start: int) -> Iterator[Span]:
        for whole in self._wholes:
            yield from whole.spans(start)


class _FourBitTensor(Stored):
    """Codes into a table of sixteen values. Blocks run on from row to row."""

    dtype = "f32"

    def __init__(self, parts: Parts, state: Mapping[str, Any]) -> None:
        shape, block = state.get("shape", ()), state.get("blocksize")
        if not (shape and is_shape(shape) and is_count(block) and block % 8 == 0 and block <= _LARGEST_BLOCK):
            raise parts.fault(".quant_state", "has an impossible shape or blocksize")
        self.shape = tuple(shape)
        self._block = block
        # For FSDP's sake the bytes may be stored as elements of a wider type.
        self._packed = parts.take("", shape=(None, 1))
        self._codes_each = 2 * CARRIERS[self._packed.dtype].itemsize
        size = math.prod(shape)
        if self._packed.shape[0] != blocks_in(size, self._codes_each) or block % self._codes_each:
            raise parts.fault("", f"does not hold the 4-bit codes of a tensor of shape {list(shape)}")
        self._table = Whole(parts.take(".quant_map", PLAIN_FLOATS, (16,)))
        self._scales = _Scales(parts, state, blocks_in(size, block))

    def read(self, start: int, stop: int, scratch: Scratch) -> Floats:
        packed = self._packed.read(*self._packed_rows(start, stop), scratch).view(np.uint8).reshape(1, -1)
        values = nibble_values(packed, _floats(self._table, scratch), scratch, high_first=True)
        first, skipped = divmod(start * self.shape[-1], self._block)
        scales = self._scales.read(first, first + blocks_in(values.size, self._block), scratch)
        apply_by_run(np.multiply, values, scales[None], self._block)
        return values[0, skipped : skipped + (stop - start) * self.shape[-1]].reshape(stop - start, -1)

    def spans(self, start: int, stop: int) -> Iterator[Span]:
        yield from self._packed.spans(*self._packed_rows(start, stop))
        yield from self._table.spans(start)
        yield from self._scales.spans(start)

    def _packed_rows(self, start: int, stop: int) -> tuple[int, int]:
        first_code = start * self.shape[-1] // self._block * self._block
        return first_code // self._codes_each, blocks_in(stop * self.shape[-1], self._codes_each)


def _floats(vector: Whole, scratch: Scratch) -> Floats:
    return to_floats(vector.array(), vector.stored.dtype, scratch).reshape(-1)


def decode_bitsandbytes(tensors: dict[str, Stored], settings: Mapping[str, Any]) -> None:
    weights = weights_with(tensors, _STATES)
    states = list(read_many([parts.take(next(filter(parts.has, _STATES)), ("u8",)) for parts in weights]))
    for parts, state in zip(weights, states, strict=True):
        where = f"the quant_state of tensor {parts.prefix}"
        parts.put("", _FourBitTensor(parts, json_object(state.tobytes(), where)))
    _decode_int8(tensors)


def _decode_int8(tensors: dict[str, Stored]) -> None:
    weights = weights_with(tensors, ".SCB")
    layouts = [layout for parts in weights if (layout := parts.optional(".weight_format")) is not None]
    if any(layout.any() for layout in list(read_many(layouts))):
        raise UnsupportedError(
            "these int8 weights are arranged for one kind of GPU (weight_format); "
            "load the model with a current bitsandbytes and save it again"
        )
    for parts in weights:
        codes = parts.take(".weight", ("i8",), (None, None))
        largest = Grid(parts.take(".SCB", PLAIN_FLOATS, codes.shape[:1]), codes.shape, (1, codes.shape[1]))
        parts.put(".weight", ScaledTensor(codes, largest, divisor=127))
