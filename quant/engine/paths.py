"""Which of the engine's kernels run."""

import os

from ggufsmith.errors import UsageError
from ggufsmith.quant import _engine
from ggufsmith.quant.codec import SIMD_VARIABLE

# Best first. All give the same bits.
PATHS = _engine.paths()


def chosen_path() -> str:
    path = os.environ.get(SIMD_VARIABLE) or PATHS[0]
    if path not in PATHS:
        raise UsageError(f"{SIMD_VARIABLE} is {path!r}; unset it, or use {' or '.join(PATHS)}")
    return path
