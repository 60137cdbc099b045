from typing import Any

import numpy as np
from numpy.typing import NDArray

def decode(
    codes: NDArray[Any],
    table: NDArray[np.float32],
    zeros: NDArray[np.float32],
    scales: NDArray[np.float32],
    out: NDArray[np.float32],
    columns: int,
    run: int,
    /,
) -> None: ...
