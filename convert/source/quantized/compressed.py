"""compressed-tensors, the format of llm-compressor and vLLM."""

from collections.abc import Mapping
from typing import Any

from ggufsmith.errors import UnsupportedError
from ggufsmith.source.elements import FP8, PLAIN_FLOATS, row_count
from ggufsmith.source.quantized.bits import PackedInColumns, PackedInRows
from ggufsmith.source.quantized.fp4 import Fp4Values, Mxfp4Tensor
from ggufsmith.source.quantized.scaled import (
    Block,
    Grid,
    IndexedGrid,
    ScaledTensor,
    integer_tensor,
    take_grid,
)
from ggufsmith.source.quantized.weight_parts import (
    Parts,
    blocks_in,
    is_block,
    is_count,
    objects_in,
    weights_with,
)
from ggufsmith.source.raw import read_many
from ggufsmith.source.stored import Stored

_FORMATS = [None, "dense", "mixed-precision", "int-quantized", "float-quantized", "naive-quantized"]
_FORMATS += ["pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"]


class _Schemes:
    """What the config's groups allow. Each tensor's shapes say which of them it follows."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        groups = objects_in(settings.get("config_groups"))
        _refuse_what_we_lack(settings, groups)
        schemes = objects_in([group.get("weights") for group in groups])
        self.bits = sorted(
            {bits for scheme in schemes if is_count(bits := scheme.get("num_bits")) and bits <= 8}
        )
        self.blocks: list[Block] = [(1, size) for s in schemes if is_count(size := s.get("group_size"))]
        self.blocks += [tuple(s["block_structure"]) for s in schemes if is_block(s.get("block_structure"))]
        self.all_asymmetric = bool(schemes) and not any(scheme.get("symmetric", True) for scheme in schemes)
        self.all_reordered = bool(schemes) and all(
            scheme.get("actorder") in ("group", "dynamic") for scheme in schemes
        )


def decode_compressed(tensors: dict[str, Stored], settings: Mapping[str, Any]) -> None:
    schemes = _Schemes(settings)
    integers = []
    for parts in weights_with(tensors, ("_packed", "_scale")):
        if parts.has("_packed"):
            if tensors[f"{parts.prefix}_packed"].dtype == "u8":
                parts.put("", _packed_floats(parts))
            else:
                integers.append(parts)
        elif parts.has(""):
            parts.put("", _unpacked(parts, schemes))
    shapes = list(read_many([parts.take("_shape", ("i32", "i64"), (None,)) for parts in integers]))
    for parts, shape in zip(integers, shapes, strict=True):
        parts.put("", _packed_integers(parts, tuple(shape[0, :8].tolist()), schemes))


def _unpacked(parts: Parts, schemes: _Schemes) -> Stored:
    weight = parts.take("", ("i8", *FP8, *PLAIN_FLOATS))
    parts.optional("_shape")
    if weight.dtype in PLAIN_FLOATS:
        # Saved uncompressed: the scales would only round these weights as the model runs.
        for suffix in ("_scale", "_zero_point", "_g_idx", "_global_scale"):
            parts.optional(suffix)
        return weight
    scale = take_grid(parts, "_scale", weight.shape, schemes.blocks, of_exponents=True)
    zero: Grid | int = 0
    if parts.has("_zero_point") or schemes.all_asymmetric:
        zero = take_grid(parts, "_zero_point", weight.shape, schemes.blocks)
        if zero.block != scale.block:
            raise parts.fault("_zero_point", "does not have one zero for each scale")
    return ScaledTensor(weight, *_by_group_index(parts, weight.shape, scale, zero, schemes))


def _packed_integers(parts: Parts, shape: tuple[int, ...], schemes: _Schemes) -> Stored:
    if len(shape) < 2 or not all(map(is_count, shape)):
        raise parts.fault("_shape", f"gives the impossible shape {list(shape)}")
    words = parts.take("_packed", ("i32",), (*shape[:-1], None))
    bits = next((bits for bits in schemes.bits if blocks_in(shape[-1] * bits, 32) == words.shape[-1]), None)
    if bits is None:
        raise parts.fault("_packed", f"does not hold rows of {shape[-1]} codes of {schemes.bits} bits")
    scale = take_grid(parts, "_scale", shape, schemes.blocks)
    # Codes and packed zeros are both stored with half their range added.
    zero: Grid | int = 1 << (bits - 1)
    if parts.has("_zero_point") or schemes.all_asymmetric:
        if len(shape) > 2 or scale.block[0] != 1:
            raise UnsupportedError(f"tensor {parts.prefix} has zero points in a layout that cannot be read")
        packed_shape = (blocks_in(row_count(shape) * bits, 32), blocks_in(shape[-1], scale.block[1]))
        zeros = PackedInColumns(parts.take("_zero_point", ("i32",), packed_shape), bits, shape[0])
        zero = Grid(zeros, shape, scale.block)
    fits = bits == 4 and zero == 8 and not parts.has("_g_idx")
    codes = PackedInRows(words, bits, shape[-1])
    return integer_tensor(codes, *_by_group_index(parts, shape, scale, zero, schemes), symmetric_int4=fits)


def _by_group_index(
    parts: Parts, shape: tuple[int, ...], scale: Grid, zero: Grid | int, schemes: _Schemes
) -> tuple[Grid, Grid | int]:
    if not parts.has("_g_idx") and not schemes.all_reordered:
        return scale, zero
    index, name = parts.take("_g_idx", ("i32", "i64"), (shape[-1],)), f"{parts.prefix}_g_idx"
    zero = IndexedGrid(zero, shape, index, name) if isinstance(zero, Grid) else zero
    return IndexedGrid(scale, shape, index, name), zero


def _packed_floats(parts: Parts) -> Stored:
    packed = parts.take("_packed", ("u8",), (None, None))
    shape = rows, columns = packed.shape[0], 2 * packed.shape[1]
    values = Fp4Values(packed, shape)
    if parts.has("_global_scale") or columns % 32:
        scale = Grid(parts.take("_scale", FP8, (rows, blocks_in(columns, 16))), shape, (1, 16))
        return ScaledTensor(values, scale, divisor=take_grid(parts, "_global_scale", shape))
    exponents = parts.take("_scale", ("u8", "f8_e8m0"), (rows, columns // 32))
    return Mxfp4Tensor(values, exponents, f"{parts.prefix}_scale")


def _refuse_what_we_lack(settings: Mapping[str, Any], groups: list[dict[str, Any]]) -> None:
    for holder in (settings, *groups, *objects_in([settings.get("sparsity_config")])):
        if (form := holder.get("format")) not in _FORMATS:
            raise UnsupportedError(
                f"compressed-tensors' {form!s:.60} format cannot be read; convert from the float checkpoint"
            )
    for transforms in objects_in([settings.get("transform_config")]):
        steps = [
            step
            for group in objects_in(transforms.get("config_groups"))
            for step in objects_in(group.get("apply"))
        ]
        if any(step.get("location") not in ("weight_input", "weight_output") for step in steps):
            raise UnsupportedError(
                "this checkpoint rotates activations as it runs (transform_config), unlike llama.cpp; "
                "convert from the float checkpoint"
            )
