from typing import Any

from numpy.typing import NDArray

def paths() -> tuple[str, ...]: ...
def pack(
    path: str,
    floats: NDArray[Any],
    float_type: int,
    blocks: NDArray[Any],
    type: int,
    importance: NDArray[Any] | None,
    keep_grid: bool,
    /,
) -> int: ...
def unpack(path: str, blocks: NDArray[Any], type: int, floats: NDArray[Any], /) -> None: ...
def compare(
    path: str,
    floats: NDArray[Any],
    float_type: int,
    blocks: NDArray[Any],
    type: int,
    sums: NDArray[Any],
    shared: int,
    /,
) -> None: ...
def lay_out(scales: NDArray[Any], codes: NDArray[Any], blocks: NDArray[Any], type: int, /) -> None: ...
