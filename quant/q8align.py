"""q8align: 8-bit blocks of two rows interleaved for a 2x2 tile multiply, and their form in a GGUF file."""

from collections.abc import Mapping
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from ggufsmith.errors import UnsupportedError
from ggufsmith.quant import _engine, codec
from ggufsmith.quant.engine.paths import chosen_path
from ggufsmith.quant.errors import NonFiniteError, ShapeError
from ggufsmith.quant.formats import FORMATS

NAME: Final = "q8align"
_FORMAT = FORMATS[NAME]
BLOCK: Final = _FORMAT.block
METADATA: Final = _FORMAT.metadata
LAYOUT_KEY: Final = "ggufsmith.expert_layout"
VERSION_KEY: Final = "ggufsmith.expert_layout_version"
VERSION: Final = int(METADATA[VERSION_KEY])

_VALUES, _SCALES = (plane.suffix for plane in _FORMAT.planes)
# In the order of the kernels' source_type.
_SOURCE_TYPES = (np.dtype(np.float32), np.dtype(np.float16), np.dtype(np.uint16))
# A strided source is copied to f32 in bands that stay in the cache.
_BAND_VALUES = 1 << 16


def plane_names(name: str) -> tuple[str, str]:
    """The names of the I8 value plane and the F32 scale plane that stand for tensor `name`."""
    return name + _VALUES, name + _SCALES


def joined_name(plane: str) -> str | None:
    """The usual name of the tensor that `plane` is a part of, or None if it is not a plane."""
    return plane.rpartition(".")[0] if plane.endswith((_VALUES, _SCALES)) else None


def plane_shapes(shape: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shapes of the two planes of a matrix, or of a stack of them."""
    if len(shape) < 2:
        raise ShapeError(f"q8align holds matrices, not arrays of shape {shape}")
    if shape[-2] % 2:
        raise ShapeError(f"q8align pairs rows, so it needs an even number of them, not {shape[-2]}")
    if shape[-1] % BLOCK:
        raise ShapeError(f"q8align needs rows that divide into blocks of {BLOCK}, not {shape[-1]} values")
    return shape, (*shape[:-1], shape[-1] // _FORMAT.planes[1].columns_per_value)


def check_version(metadata: Mapping[str, object]) -> bool:
    """Whether a file's experts are q8align. Refuses a layout or version that we do not know."""
    layout, version = metadata.get(LAYOUT_KEY), metadata.get(VERSION_KEY)
    if layout is None and version is None:
        return False
    if not isinstance(layout, str) or layout != NAME:
        raise UnsupportedError(f"the expert layout {layout!r} is unknown to this release; upgrade ggufsmith")
    if not isinstance(version, int | np.integer) or isinstance(version, bool) or version < 1:
        raise UnsupportedError(
            f"{VERSION_KEY} is {version!r}, which is not a version; convert the model again"
        )
    if version > VERSION:
        raise UnsupportedError(
            f"the file has q8align version {version}, and this release reads up to {VERSION}; "
            "upgrade ggufsmith"
        )
    return True


def pack_into(
    src: NDArray[Any], values: NDArray[Any], scales: NDArray[Any], *, activations: bool = False
) -> None:
    """Packs a 2-D f32, f16 or bf16 (uint16) array of any strides, on one thread and without the GIL."""
    if src.ndim != 2 or src.dtype not in _SOURCE_TYPES:
        raise ShapeError(f"q8align packs 2-D f32, f16 or bf16 arrays, not {src.dtype} of shape {src.shape}")
    _check_planes(values, scales, src.shape)
    if not (values.flags.c_contiguous and scales.flags.c_contiguous):
        raise ShapeError("q8align's planes must be contiguous")
    direct = src.strides[1] == src.itemsize and src.flags.aligned
    band = max(2, len(src) if direct else _BAND_VALUES // max(1, src.shape[1]) // 32 * 32 or 32)
    widened = None if direct else np.empty((band, src.shape[1]), np.float32)
    for start in range(0, len(src), band):
        rows = slice(start, start + band)
        part = src[rows] if widened is None else codec.to_f32(src[rows], widened[: len(src) - start])
        type = _SOURCE_TYPES.index(part.dtype)
        if not _engine.pack_q8align(chosen_path(), part, type, values[rows], scales[rows], activations):
            raise NonFiniteError("a value is a NaN or an infinity")


def pack(src: NDArray[Any], *, activations: bool = False) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    """The value and scale planes of a matrix, or of a stack of matrices."""
    values_shape, scales_shape = plane_shapes(src.shape)
    values, scales = np.empty(values_shape, np.int8), np.empty(scales_shape, np.float32)
    for matrix in np.ndindex(src.shape[:-2]):
        pack_into(src[matrix], values[matrix], scales[matrix], activations=activations)
    return values, scales


def unpack(values: NDArray[Any], scales: NDArray[Any], *, activations: bool = False) -> NDArray[np.float32]:
    _check_planes(values, scales, values.shape)
    if values.size == 0:
        return np.zeros(values.shape, np.float32)
    blocks = values.shape[-1] // BLOCK
    by_row = values.view(np.int8).reshape(-1, blocks, 4, 2, 8).transpose(0, 3, 1, 2, 4)
    corners = scales.reshape(-1, blocks, 2, 2)
    row_scales = (corners[..., 0] if activations else corners[..., 0, :]).transpose(0, 2, 1)
    result = by_row.astype(np.float32, order="C")
    with np.errstate(invalid="ignore", over="ignore"):  # a damaged scale is the caller's to report
        result *= row_scales[..., None, None]
    return result.reshape(values.shape)


def _check_planes(values: NDArray[Any], scales: NDArray[Any], shape: tuple[int, ...]) -> None:
    expected = plane_shapes(shape)
    if (values.shape, scales.shape) != expected:
        raise ShapeError(
            f"q8align's planes must have the shapes {expected[0]} and {expected[1]}, "
            f"not {values.shape} and {scales.shape}"
        )
    if values.dtype not in (np.int8, np.uint8) or scales.dtype != np.float32:
        raise ShapeError(f"q8align's planes must be int8 and float32, not {values.dtype} and {scales.dtype}")
