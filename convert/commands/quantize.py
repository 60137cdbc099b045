"""Quantizing and dequantizing single arrays, on all usable cores."""

import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggufsmith.base import parallel, system
from ggufsmith.errors import UnsupportedError, UsageError, naming
from ggufsmith.quant import codec, formats

# Weights in one piece of work: a multiple of every block's length.
_PIECE = 1 << 18


def quantize(
    array: Any, type: str, *, importance: Any | None = None, threads: int | None = None
) -> NDArray[np.uint8]:
    """Packs floats into the blocks of a ggml type such as "q8_0" or "Q4_K", along the last axis.

    `array` is a numpy array (ml_dtypes' bfloat16 too) or a torch tensor on any device. The result has the
    same leading axes, and each row's bytes along the last. `importance` gives each column a weight for its
    squared error. Raises `WeightError` for a NaN, an infinity, or a value that the type cannot hold.
    """
    type = _type_name(type)
    codec.check_encodable(type)
    floats = _floats(array)
    rows = _rows(floats)
    blocks = np.empty((len(rows), formats.row_bytes(type, rows.shape[1])), np.uint8)
    weights = None if importance is None else codec.checked_importance(_numbers(importance), rows.shape[1])

    def pack(band: slice, cols: slice, bytes_: slice) -> None:
        codec.pack_into(
            rows[band, cols], blocks[band, bytes_], type, None if weights is None else weights[cols]
        )

    with naming("the array"):
        _in_pieces(pack, rows.shape, type, threads)
    return blocks.reshape(*floats.shape[:-1], blocks.shape[1])


def dequantize(blocks: Any, type: str, *, threads: int | None = None) -> NDArray[np.float32]:
    """Decodes uint8 rows of blocks, as `quantize` and GGUF readers give them, to float32."""
    type = _type_name(type)
    packed = np.frombuffer(blocks, np.uint8) if isinstance(blocks, bytes) else _as_numpy(blocks)
    if packed.dtype != np.uint8:
        raise UsageError(f"blocks must be uint8, not {packed.dtype}; view them as uint8")
    rows = _rows(packed)
    floats = np.empty((len(rows), formats.row_length(type, rows.shape[1])), np.float32)

    def unpack(band: slice, cols: slice, bytes_: slice) -> None:
        codec.unpack(rows[band, bytes_], type, floats[band, cols])

    try:
        _in_pieces(unpack, floats.shape, type, threads)
    except UnsupportedError as error:
        raise UsageError(*error.args) from error  # here the type is an argument
    return floats.reshape(*packed.shape[:-1], floats.shape[1])


def _in_pieces(
    work: Callable[[slice, slice, slice], None], shape: tuple[int, ...], type: str, threads: int | None
) -> None:
    """Calls `work` with each piece's rows, its columns, and those columns' bytes."""
    if threads is not None and not (isinstance(threads, int) and threads >= 1):
        raise UsageError(f"threads must be a whole number of 1 or more, not {threads!r}")
    rows, cols = shape
    height = max(1, _PIECE // max(1, cols))
    pieces = [
        (
            slice(row, row + height),
            slice(col, col + _PIECE),
            slice(formats.row_bytes(type, col), formats.row_bytes(type, col + _PIECE)),
        )
        for row in range(0, rows, height)
        for col in range(0, cols, _PIECE)
    ]
    threads = min(len(pieces), threads or system.usable_cores())
    if threads > 1:
        parallel.run(pieces, lambda piece, _: work(*piece), threads)
    else:
        for piece in pieces:
            work(*piece)


def _type_name(type: object) -> str:
    if not isinstance(type, str):
        raise UsageError(f'the type must be a name such as "q4_k", not {type!r}')
    if formats.by_name(type.lower()).planes:
        raise UsageError(f"{type!r} is not a ggml type, and exists only in files; use q8_0")
    return type.lower()


def _rows(array: NDArray[Any]) -> NDArray[Any]:
    if array.ndim == 0:
        raise UsageError("a single number has no rows; give an array with at least one axis")
    return array.reshape(math.prod(array.shape[:-1]), array.shape[-1])


def _is_tensor(array: Any) -> bool:
    # Whoever has a tensor has already imported torch.
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


def _as_numpy(array: Any) -> NDArray[Any]:
    try:
        return np.asarray(array.numpy(force=True) if _is_tensor(array) else array)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"cannot read the {type(array).__name__} as an array: {error}") from error


def _floats(array: Any) -> NDArray[Any]:
    """As the packers take them: f32, f16, or bf16 in uint16. Those three are not copied."""
    if _is_tensor(array) and array.is_floating_point():
        torch = sys.modules["torch"]
        if array.dtype == torch.bfloat16 and array.layout == torch.strided:
            return _as_numpy(array.detach().view(torch.int16)).view(np.uint16)
        if array.dtype != torch.float16:
            array = array.float()
    values = _as_numpy(array)
    if values.dtype.name == "bfloat16":
        return values.view(np.uint16)
    if values.dtype in (np.float32, np.float16):
        return values
    if not values.dtype.name.startswith("float"):
        raise UsageError(f"the array holds {values.dtype}, not floats; convert it to float32")
    with np.errstate(over="ignore"):
        return values.astype(np.float32)


def _numbers(array: Any) -> NDArray[Any]:
    if _is_tensor(array):
        array = array.float()
    values = _as_numpy(array)
    return values if values.dtype.kind in "biu" else codec.to_f32(_floats(values))
