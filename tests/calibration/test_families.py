"""Every registered family runs layer by layer as transformers runs it whole."""

import numpy as np
import pytest
import torch

from ggufsmith.calibration.matrix_inputs import Wiring
from ggufsmith.calibration.sensitivity import Surveyor
from ggufsmith.calibration.statistics import layer_statistics
from ggufsmith.calibration.store import Store, Survey
from ggufsmith.runner.layer_stream import LayerStream
from ggufsmith.runner.skeleton import Skeleton
from ggufsmith.runner.torch_threads import workers
from support import llama, tiny
from support.opening import load_model, noting


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_streamed_logits_are_transformers_own_and_every_matrix_is_reached(family):
    ids = np.random.default_rng(0).integers(3, 250, (2, 24))
    model = load_model(tiny.checkpoint(family))
    skeleton = Skeleton(model, "cpu")
    reached = {}
    with workers(2) as pool:
        stream = LayerStream(skeleton, ids, pool)
        for _ in range(len(skeleton.layers) + 1):
            for found in layer_statistics(stream, Wiring(skeleton), "all", hessians=False):
                assert found.tokens == ids.size
                for name in found.feed.tensors:
                    assert found.moments.shape == model.tensors[name].shape[-1:]
                    reached.setdefault(name, []).append(found.feed.matrix)
        head = skeleton.read(skeleton.weight_name(skeleton.head))
        logits = stream.logits(lambda hidden: torch.nn.functional.linear(hidden, head), 0)

    expected = tiny.reference_logits(tiny.model(family), ids[1])
    assert llama.logit_errors(logits[1].numpy(), expected).max() < 1e-9
    matrices = model.tensors.keys() - model.protected_types()
    if "output.weight" in matrices:
        matrices.remove("token_embd.weight")
    assert reached == {name: list(range(int(np.prod(model.tensors[name].shape[:-2])))) for name in matrices}


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_gradients_reach_every_matrix_that_moves_the_output(family, tmp_path):
    ids = np.random.default_rng(0).integers(3, 250, (1, 16))
    model, survey = load_model(tiny.checkpoint(family)), Survey("", ["q4_0"])
    with workers(1) as pool:
        stream = LayerStream(Skeleton(model, "cpu"), ids, pool)
        Surveyor(stream, Store(tmp_path), survey.types).run(survey, noting(None))
    # Latent attention's per-head matrices are not products in transformers, and an indexer only selects.
    unmeasured = ("attn_k_b", "attn_v_b", "indexer")
    matrices = model.tensors.keys() - model.protected_types()
    assert survey.costs.keys() == {name for name in matrices if not any(part in name for part in unmeasured)}
    assert all(0 <= costs["q4_0"] < 10 for costs in survey.costs.values())
