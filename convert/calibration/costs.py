"""The KL divergence that a tensor would add in each type, estimated by rounding some of its rows."""

import math
from collections.abc import Iterable

import numpy as np

from ggufsmith.calibration.guides import Guide, row_factor
from ggufsmith.model.loading import Model
from ggufsmith.quant.feedback.factoring import Factor, factor
from ggufsmith.quant.feedback.grids import Floats
from ggufsmith.quant.feedback.solver import solve
from ggufsmith.quant.formats import FORMATS, GRIDS
from ggufsmith.source import view_reading

_SAMPLE_RUNS = 16
_RUN_ROWS = 4
_DAMPING = 0.05


def type_costs(model: Model, name: str, hessian: Floats, types: Iterable[str]) -> dict[str, float]:
    """`hessian` is the sum of `|gradient|^2 * x x'` over the tokens, divided by their number.

    Errors in different rows are taken to be independent, and every row to count the same.
    """
    view = model.tensors[name]
    rows = _sample(model, name)
    factors: dict[int, Factor] = {}
    costs = {}
    for kind in types:
        if view.shape[-1] % FORMATS[kind].block == 0:
            group = GRIDS[kind].group
            if group not in factors:
                factors[group] = factor(hessian, group, _DAMPING)
            loss = solve(rows, factors[group], kind).loss if hessian.any() else np.zeros(1)
            costs[kind] = float(loss.mean(dtype=np.float64)) / 2
    return costs


def coupling_gain(guide: Guide, rows: int) -> float:
    """The share of the loss that is left once rows make up for each other."""
    left = sum(
        len(each) * float(row_factor(each).pivots.sum() / each.trace()) for each in guide.couplings.values()
    )
    return (left + rows - sum(map(len, guide.couplings.values()))) / rows


def _sample(model: Model, name: str) -> Floats:
    view = model.tensors[name]
    *stacked, height, width = view.shape
    length = min(_RUN_ROWS, height)
    runs = []
    for run in range(_SAMPLE_RUNS):
        matrix = run * math.prod(stacked) // _SAMPLE_RUNS
        # The odd step keeps the runs off the same place in every head.
        first = (run * height // _SAMPLE_RUNS + 13 * run) % (height - length + 1)
        box = (*[(matrix, matrix + 1)] * len(stacked), (first, first + length), (0, width))
        runs.append(view_reading.read_f32(view, model.stored, box).reshape(length, width))
    return np.concatenate(runs)
