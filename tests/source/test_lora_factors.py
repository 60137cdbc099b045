"""The factors of a change multiply to what the view makes of the merged update."""

import numpy as np
import pytest
import torch

from ggufsmith.archs.parts.arithmetic import negative_exp, times
from ggufsmith.archs.view import Source, concat, stack
from ggufsmith.source import live, view_reading
from ggufsmith.source.lora.factors import Factor, change_of
from ggufsmith.source.lora.tracing import NotLowRank
from ggufsmith.source.lora.updates import MergedTensor, Patch, Update
from ggufsmith.source.raw import Whole

ALPHA = 5.0
X, Y, PLAIN = (Source(name, (12, 8)) for name in "xyz")


def updated(rank, scaling):
    random = torch.Generator().manual_seed(rank)
    sides = {"a": (rank, 8), "b": (12, rank)}
    a, b = live.live_tensors({k: torch.randn(shape, generator=random) for k, shape in sides.items()}).values()
    return [Patch(Update(Whole(a), Whole(b), scaling, 1, transposed=False), range(12), 0)]


PATCHES = {"x": updated(2, 0.7), "y": updated(3, 1.5)}
LOW_RANK = {
    "scaled": times(X, 3.0),
    "side by side": concat([X, PLAIN, times(Y, 0.5)], 0),
    "turned and thinned": X.transposed().slice(1, 1, 12, 2),
    "columns reordered": X.reshape(12, 2, 4).permute(0, 2, 1).reshape(12, 8),
    "unequal experts": stack([PLAIN, Y, X]),
    "one matrix cut into experts": X.reshape(3, 4, 8).transposed(),
}


@pytest.mark.parametrize("case", LOW_RANK)
def test_factors_multiply_to_the_view_of_the_update(case):
    view, zeros = LOW_RANK[case], live.live_tensors({"": torch.zeros(12, 8)})[""]
    merged = {name: MergedTensor(zeros, PATCHES.get(name, [])) for name in "xyz"}
    change = change_of(view, PATCHES, ALPHA)
    factors = (Factor(change, is_b=is_b) for is_b in (False, True))
    a, b = (view_reading.read_f32(Source("", factor.shape), {"": factor}) for factor in factors)
    np.testing.assert_allclose(ALPHA / change.rank * b @ a, view_reading.read_f32(view, merged), atol=1e-5)


@pytest.mark.parametrize(
    "view",
    [X.reshape(6, 16), X.reshape(24, 4), concat([PLAIN, X], 1), negative_exp(X)],
    ids=["rows joined", "rows parted", "columns added", "not linear"],
)
def test_view_that_two_factors_cannot_follow_is_refused(view):
    with pytest.raises(NotLowRank):
        change_of(view, PATCHES, ALPHA)
