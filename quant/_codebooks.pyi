import numpy as np
from numpy.typing import NDArray

def encode(
    path: str,
    tables: bytes,
    floats: NDArray[np.float32],
    importance: NDArray[np.float32],
    blocks: NDArray[np.uint8],
    /,
) -> int: ...
def decode(path: str, tables: bytes, blocks: NDArray[np.uint8], floats: NDArray[np.float32], /) -> int: ...
def round_group(
    path: str,
    tables: bytes,
    targets: NDArray[np.float32],
    root: NDArray[np.float32],
    feedback: NDArray[np.float32],
    units: NDArray[np.float32],
    values: NDArray[np.float32],
    codes: NDArray[np.int32],
    scales: NDArray[np.int32],
    loss: NDArray[np.float32],
    /,
) -> int: ...
def lay_out(
    tables: bytes,
    units: NDArray[np.float16],
    scales: NDArray[np.int32],
    words: NDArray[np.int32],
    signs: NDArray[np.int32],
    blocks: NDArray[np.uint8],
    /,
) -> int: ...
