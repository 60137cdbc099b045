"""The error-feedback solver. Its blocks are decoded by gguf, which we did not write."""

import gguf
import numpy as np
import pytest

from ggufsmith.quant import _feedback, codec
from ggufsmith.quant.errors import NonFiniteError, RangeError
from ggufsmith.quant.feedback.factoring import factor, typical
from ggufsmith.quant.feedback.solver import solve
from ggufsmith.quant.formats import GRIDS
from support import native

pytestmark = pytest.mark.kernels
COLUMNS = 512
DAMPING = 0.01


def correlated(seed, width):
    rng = np.random.default_rng(seed)
    mixing = rng.standard_normal((width, width)) / np.arange(1, width + 1)[:, None] ** 0.8
    samples = (rng.standard_normal((2 * width, width)) @ mixing).astype(np.float32)
    return samples.T @ samples


HESSIAN = correlated(0, COLUMNS)
# Not a whole number of SIMD lanes.
WEIGHTS = 0.02 * np.random.default_rng(1).standard_normal((70, COLUMNS), np.float32)


def decoded(blocks, kind):
    return gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind.upper()])


def solved(weights, kind, hessian=HESSIAN, rows=None):
    return solve(weights, factor(hessian, GRIDS[kind].group, DAMPING), kind, rows)


def row_losses(errors, hessian):
    return ((errors.astype(np.float64) @ hessian) * errors).sum(axis=1)


@pytest.mark.parametrize("kind", GRIDS)
def test_the_blocks_hold_what_the_solver_chose_and_beat_importance_weights(kind):
    result = solved(WEIGHTS, kind)
    errors = decoded(result.blocks, kind) - WEIGHTS
    damped = HESSIAN + DAMPING * typical(HESSIAN.diagonal()) * np.eye(COLUMNS)
    np.testing.assert_allclose(result.loss, row_losses(errors, damped), rtol=2e-3)

    weighted = decoded(codec.pack(WEIGHTS, kind, importance=HESSIAN.diagonal().copy()), kind) - WEIGHTS
    assert row_losses(errors, HESSIAN).sum() < 0.4 * row_losses(weighted, HESSIAN).sum()


@pytest.mark.parametrize("kind", GRIDS)
def test_extreme_rows_stay_finite_and_close(kind):
    weights = WEIGHTS[:6].copy()
    weights[0], weights[1], weights[2], weights[3, 7] = 0, 1e-30, 0.5, 1e5 if "_1" not in kind else 1e4
    weights[4] = np.abs(weights[4])
    weights[5] *= 1e-3
    values = decoded(solved(weights, kind).blocks, kind)
    assert not values[:1].any()
    assert np.abs(values[1]).max() < 1e-6
    errors = np.linalg.norm((values - weights)[2:], axis=1) / np.linalg.norm(weights[2:], axis=1)
    assert errors.max() < 0.8


@pytest.mark.parametrize("kind", ["q4_0", "q4_k"])
@pytest.mark.parametrize(
    ("value", "error"), [(np.nan, NonFiniteError), (1e12, RangeError), (3e38, RangeError)]
)
def test_weights_that_cannot_be_stored_are_refused(kind, value, error):
    weights = WEIGHTS.copy()
    weights[3, 5] = value
    with pytest.raises(error):
        solved(weights, kind)


def test_rows_make_up_for_each_other():
    weights = 0.02 * np.random.default_rng(2).standard_normal((300, COLUMNS), np.float32)
    outputs = correlated(3, len(weights))

    def loss(rows):
        errors = decoded(solved(weights, "q4_k", rows=rows).blocks, "q4_k") - weights
        return ((outputs @ errors) * (errors @ HESSIAN)).sum()

    assert loss(factor(outputs, 1, 0.04)) < 0.5 * loss(None)


def test_a_hessian_that_cannot_be_factored_gets_more_damping_and_then_importance_weights():
    identity, ones = np.eye(64, dtype=np.float32), np.ones((64, 64), np.float32)
    assert factor(ones, 32, DAMPING).fallback is None
    assert factor(ones - 0.05 * identity, 32, DAMPING).fallback == "damping raised to 0.1"
    for hopeless in (2 * identity - ones, 0 * ones, np.where(identity, 1, np.nan).astype(np.float32)):
        made = factor(hopeless, 32, DAMPING)
        assert made.fallback == "importance-weighted rounding"
        weights = WEIGHTS[:, :64]
        errors = decoded(solve(weights, made, "q4_0").blocks, "q4_0") - weights
        assert np.linalg.norm(errors) < 0.1 * np.linalg.norm(weights)


def test_a_massive_activation_does_not_drown_the_feedback():
    massive = HESSIAN.copy()
    massive[9, 9] *= 1e7
    losses = [
        row_losses(decoded(solved(WEIGHTS, "q4_0", hessian).blocks, "q4_0") - WEIGHTS, HESSIAN).sum()
        for hessian in (massive, HESSIAN)
    ]
    assert losses[0] < 1.5 * losses[1]


@pytest.mark.parametrize("kind", GRIDS)
def test_the_portable_path_gives_the_same_bytes(kind, monkeypatch):
    best = solved(WEIGHTS, kind).blocks
    monkeypatch.setenv(codec.SIMD_VARIABLE, "portable")
    assert np.array_equal(solved(WEIGHTS, kind).blocks, best)


def first_call(kind, monkeypatch):
    calls = []
    real = _feedback.round_group
    with monkeypatch.context() as patch:
        patch.setattr(_feedback, "round_group", lambda *args: calls.append(args) or real(*args))
        solved(WEIGHTS, kind)
    return calls[0]


@pytest.mark.parametrize("kind", ["q4_0", "q5_1", "q2_k", "q6_k", "iq4_xs"])
def test_arm_chooses_the_same(kind, monkeypatch):
    grid, *inputs, _, levels, scales, _, _ = first_call(kind, monkeypatch)
    counts = np.array([*grid, len(inputs[0]), *levels.shape], np.int32)
    program = native.build("feedback_driver.c", "feedback/baseline.c")
    output = native.run(program, input=b"".join(array.tobytes() for array in (counts, *inputs)))
    assert output == levels.tobytes() + scales.tobytes()


def test_the_kernel_refuses_buffers_of_the_wrong_size(monkeypatch):
    grid, *arrays, baseline = first_call("q4_0", monkeypatch)
    for index, array in enumerate(arrays):
        cut = [*arrays[:index], array.ravel()[:-1].copy(), *arrays[index + 1 :]]
        with pytest.raises(ValueError, match="disagree in size"):
            _feedback.round_group(grid, *cut, baseline)
