"""From router logits to each token's experts and their weights."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ggufsmith.errors import SourceError
from ggufsmith.quant import _engine
from ggufsmith.quant.errors import NonFiniteError


@dataclass(frozen=True, eq=False)
class Routing:
    """Scores are the softmax or sigmoid of the logits. The `used` best are kept, normalised and scaled."""

    experts: int
    used: int
    sigmoid: bool = False
    normalize: bool = True
    scale: float = 1.0
    # Counts for choosing experts, not for weighting them.
    bias: NDArray[np.float32] | None = None
    # Experts are chosen within the best `groups_used` groups, each scored by the sum of its two best.
    groups: int = 1
    groups_used: int = 1

    def __post_init__(self) -> None:
        if self.experts > np.iinfo(np.int32).max:
            raise SourceError(f"cannot number {self.experts} experts")
        if not 1 <= self.groups_used <= self.groups or self.experts % self.groups:
            raise SourceError(
                f"cannot use {self.groups_used} of {self.groups} groups of {self.experts} experts"
            )
        allowed = self.experts // self.groups * self.groups_used
        if not 1 <= self.used <= allowed:
            raise SourceError(f"cannot choose {self.used} of {allowed} experts")
        if self.bias is not None and self.bias.shape != (self.experts,):
            raise SourceError(
                f"the selection bias has the shape {self.bias.shape}, for {self.experts} experts"
            )
        if not math.isfinite(self.scale) or (self.bias is not None and not np.isfinite(self.bias).all()):
            raise NonFiniteError("the routing's scale or selection bias is not finite")

    def route(self, logits: NDArray[np.float32]) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
        """[tokens, used] ids and weights, best first, from contiguous [tokens, experts] logits."""
        shape = (len(logits), self.used)
        ids, weights = np.empty(shape, np.int32), np.empty(shape, np.float32)
        bias = None if self.bias is None else self.bias[None]
        rule = (self.used, self.groups, self.groups_used, self.sigmoid, self.normalize, self.scale, bias)
        if not _engine.route(*rule, logits, ids, weights):
            raise NonFiniteError("the router logits hold a NaN or +inf, or are all -inf for a token")
        return ids, weights
