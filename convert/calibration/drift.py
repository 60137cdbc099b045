"""Lets each layer make up for the errors of the rounded layers before it.

A second stream runs the text through the layers as they were rounded. Its hidden states drift from the
source's. A matrix whose output is added to the hidden state can take back the part of that drift which its
own inputs predict, so it is moved by a ridge regression before it is rounded.
"""

import itertools
from typing import Any

import numpy as np

from ggufsmith.model.loading import Model
from ggufsmith.quant.feedback.factoring import typical
from ggufsmith.quant.feedback.grids import Floats
from ggufsmith.runner.layer_stream import LayerStream, hidden_of

# The matrices that add to the hidden state.
_WRITERS = ("attn_output", "ssm_out", "ffn_down", "ffn_down_exps")
# Attention and the feed-forward part predict much the same drift, so neither takes back all that it could.
_SHARE = 0.8
# Inputs predict only a few per cent of the drift, so the fit needs this much ridge for each column per token.
_RIDGE = 15
# A chunk's first token drifts a hundred times as far as the others. It counts as this many typical ones.
_FARTHEST = 3


class Drift:
    """What the source's hidden states exceed the rounded model's by, at the input of their next layer."""

    def __init__(self, source: LayerStream, rounded: LayerStream) -> None:
        self._model = source.skeleton.model
        self._starts = [0, *itertools.accumulate(batch.numel() for batch in source.batches)]
        first = hidden_of(source.results[0])
        self.tokens = source.shelf.zeros((self._starts[-1], first.shape[-1]), first)
        for batch, (exact, drifted) in enumerate(zip(source.results, rounded.results, strict=True)):
            drift = (hidden_of(exact) - hidden_of(drifted)).flatten(0, -2)
            lengths = drift.norm(dim=1, keepdim=True)
            self.of_batch(batch).copy_(
                drift * (_FARTHEST * lengths.median() / (lengths + 1e-30)).clamp(max=1)
            )
            source.shelf.rest()

    def of_batch(self, batch: int) -> Any:
        return self.tokens[self._starts[batch] : self._starts[batch + 1]]

    def can_be_undone_by(self, tensor: str) -> bool:
        block, _, role = tensor.removesuffix(".weight").rpartition(".")
        tensors = self._model.tensors
        if role not in _WRITERS or tensors[tensor].shape[-2] != self.tokens.shape[1]:
            return False
        # A family that normalises what it adds would undo the correction.
        return f"{block}.post_ffw_norm.weight" not in tensors


def correction(model: Model, pull: Floats, hessian: Floats, tokens: float) -> Floats:
    """What to add to a matrix, given the sums of the drift times its inputs, and of their products."""
    gain = model.metadata.get(f"{model.architecture}.residual_scale")
    energies = hessian.diagonal() + np.float32(0.01 * typical(hessian.diagonal()) or 1)
    ridge = np.diag(energies * np.float32(_RIDGE * len(hessian) / tokens))
    fitted: Floats = np.linalg.solve(hessian + ridge, pull.T).T
    return fitted * np.float32(_SHARE / (gain if isinstance(gain, float) and gain else 1))
