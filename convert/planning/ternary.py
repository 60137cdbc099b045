"""Warns of a ternary type for ordinary weights: the file would be true to its type, and useless."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from ggufsmith.base.context import Context
from ggufsmith.errors import WeightError
from ggufsmith.model.loading import Model
from ggufsmith.planning.outputs import Output
from ggufsmith.quant import codec
from ggufsmith.quant.formats import FORMATS
from ggufsmith.source import view_reading

# Weights that were trained to be ternary lose next to nothing, and Gaussian ones about 0.8.
TERNARY_ERROR = 0.25
_PROBED_TENSORS, _PROBED_ROWS = 8, 8


def ternary_warning(type: str, error: float) -> str:
    return (
        f"The source's weights are not ternary, so {type} loses most of them (relative error {error:.2f}), "
        "and the model will talk gibberish. It is only for models that were trained with three levels. "
        "Use q2_k or a larger type."
    )


def note_if_not_ternary(outputs: Sequence[Output], ctx: Context) -> None:
    for output in outputs:
        _probe(output.model, output.choice.types, ctx)


def _probe(model: Model, types: Mapping[str, str], ctx: Context) -> None:
    """Rounds a corner of one tensor of each kind."""
    kinds = {name.split(".", 2)[-1]: name for name, type in types.items() if FORMATS[type].ternary}
    for name in list(kinds.values())[:_PROBED_TENSORS]:
        view, type = model.tensors[name], types[name]
        *leading, height, _ = view.shape
        corner = (*[(0, 1)] * len(leading), (0, min(height, _PROBED_ROWS)), (0, FORMATS[type].block))
        rows = view_reading.read_f32(view, model.stored, corner).reshape(-1, FORMATS[type].block)
        try:
            error, energy, _ = codec.compare(codec.pack(rows, type), type, rows).sum((1, 2), np.float64)
        except WeightError:
            continue  # writing reports it, with its place
        if error > TERNARY_ERROR**2 * energy:
            ctx.note(ternary_warning(type, math.sqrt(error / energy)))
            return
