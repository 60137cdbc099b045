import numpy as np
from numpy.typing import NDArray

LANES: int

def round_group(
    grid: tuple[int, int, bool, bool, bool, int, int],
    trials: NDArray[np.float32],
    weights: NDArray[np.float32],
    carried: NDArray[np.float32],
    feedback: NDArray[np.float32],
    pivots: NDArray[np.float32],
    units: NDArray[np.float32],
    errors: NDArray[np.float32],
    levels: NDArray[np.int8],
    scales: NDArray[np.float32],
    loss: NDArray[np.float32],
    baseline: bool,
    /,
) -> None: ...
