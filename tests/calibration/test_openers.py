"""First tokens, which become attention sinks, count in the Hessians and nowhere else."""

import numpy as np

from ggufsmith.calibration.matrix_inputs import Wiring
from ggufsmith.calibration.statistics import layer_statistics
from ggufsmith.calibration.tokens import openers
from ggufsmith.runner.layer_stream import LayerStream
from ggufsmith.runner.skeleton import Skeleton
from ggufsmith.runner.torch_threads import workers
from support import tiny
from support.opening import load_model


def test_the_commonest_tokens_open_texts_unless_one_token_always_does():
    ids = np.array([[5, 9, 9, 9, 7, 7, 1, 2], [6, 9, 7, 3, 4, 8, 10, 11]])
    assert openers(ids) == [9, 7]
    ids[:, 0] = 0
    assert openers(ids) == []


def test_openers_add_to_the_hessians_and_leave_the_importance_matrix_as_it_is():
    skeleton = Skeleton(load_model(tiny.checkpoint("granitemoe")), "cpu")
    ids = np.random.default_rng(0).integers(3, 100, (4, 64))

    def statistics(first_tokens):
        with workers(1) as pool:
            stream, wiring = LayerStream(skeleton, ids, pool, openers=first_tokens), Wiring(skeleton)
            layers = (layer_statistics(stream, wiring, "routed", hessians=True) for _ in skeleton.layers)
            return {found.matrices: found for layer in layers for found in layer}

    plain, opened = statistics(()), statistics(range(100, 250))
    assert plain.keys() == opened.keys()
    grown = []
    for matrices, before in plain.items():
        after = opened[matrices]
        assert (after.tokens, after.routed) == (before.tokens, before.routed)
        np.testing.assert_allclose(after.squares, before.squares, rtol=1e-4)
        if after.moments.trace() > 1.05 * before.moments.trace():
            grown.append(matrices)
    assert {each for each in plain if "_exps" not in each.tensors[0]} < set(grown)
    assert len(grown) > len(plain) / 2
