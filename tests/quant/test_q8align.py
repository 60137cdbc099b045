import numpy as np
import pytest

from ggufsmith.quant import q8align
from ggufsmith.quant.engine.paths import PATHS
from ggufsmith.quant.errors import NonFiniteError, ShapeError
from support.experts import q8align_by_index, rounded

pytestmark = pytest.mark.kernels


@pytest.fixture(params=PATHS)
def every_path(request, monkeypatch):
    monkeypatch.setenv("GGUFSMITH_SIMD", request.param)


def awkward_matrix(rows, cols):
    random = np.random.default_rng(rows * cols)
    matrix = random.standard_normal((rows, cols), np.float32)
    blocks = matrix.reshape(-1, 32)
    blocks *= 10 ** random.uniform(-30, 30, (len(blocks), 1)).astype(np.float32)
    blocks[0] = [127, *np.arange(-15.5, 15)]  # a scale of 1, and every value a tie
    blocks[1::5] = 0
    blocks[2::7, 3] = -np.finfo(np.float32).max
    return matrix


def same_planes(found, expected):
    return all(
        a.shape == b.shape and a.tobytes() == b.tobytes() for a, b in zip(found, expected, strict=True)
    )


@pytest.mark.parametrize("activations", [False, True])
@pytest.mark.parametrize("shape", [(2, 32), (6, 96), (4, 256), (4, 608)])
def test_bytes_follow_the_specification(every_path, shape, activations):
    matrix = awkward_matrix(*shape)
    expected = q8align_by_index(matrix, activations=activations)
    assert same_planes(q8align.pack(matrix, activations=activations), expected)


def test_version_1_is_pinned():
    matrix = np.array([[127, *range(1, 32)], [-254, *range(-2, -64, -2)]], np.float32)
    values, scales = q8align.pack(matrix)
    assert values.tobytes().hex() == (
        "7f0102030405060781fffefdfcfbfaf908090a0b0c0d0e0ff8f7f6f5f4f3f2f1"
        "1011121314151617f0efeeedecebeae918191a1b1c1d1e1fe8e7e6e5e4e3e2e1"
    )
    assert scales.ravel().tolist() == [1, 2, 1, 2]
    assert q8align.plane_names("blk.0.ffn_up_exps.weight") == (
        "blk.0.ffn_up_exps.weight.q8a_values",
        "blk.0.ffn_up_exps.weight.q8a_scales",
    )
    assert q8align.METADATA == {
        "general.alignment": 64,
        "ggufsmith.expert_layout": "q8align",
        "ggufsmith.expert_layout_version": 1,
    }


@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16"])
def test_any_source_type_and_strides_give_the_same_bytes(every_path, dtype):
    # Eight significant bits, which all three types hold.
    exact = (np.random.default_rng(0).integers(-255, 256, (166, 1056)) / 64).astype(np.float32)
    source = {
        "f32": exact,
        "f16": exact.astype(np.float16),
        "bf16": (exact.view(np.uint32) >> 16).astype(np.uint16),
    }[dtype]
    unaligned = np.frombuffer(b"\0" + source.tobytes(), source.dtype, offset=1).reshape(source.shape)
    forms = (source, np.asfortranarray(source), source.repeat(2, 0)[::2], source.repeat(2, 1)[:, ::2])
    for form in (*forms, source[::-1].copy()[::-1], unaligned):
        assert same_planes(q8align.pack(form), q8align.pack(exact))


@pytest.mark.parametrize("activations", [False, True])
def test_unpacking_a_stack_gives_the_rounded_values(activations):
    stack = np.random.default_rng(0).standard_normal((3, 6, 96), np.float32)
    found = q8align.unpack(*q8align.pack(stack, activations=activations), activations=activations)
    assert np.array_equal(found, rounded(stack, "q8align").astype(np.float32))


def test_a_scale_too_small_to_invert_gives_zeros(every_path):
    values, scales = q8align.pack(np.full((2, 32), 1e-40, np.float32))
    assert not values.any() and np.isfinite(scales).all()


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("place", [(0, 0), (1, 255), (3, 287)])
def test_non_finite_values_are_reported(every_path, bad, place):
    for dtype in np.float32, np.float16:
        matrix = np.ones((4, 288), dtype)
        matrix[place] = bad
        with pytest.raises(NonFiniteError):
            q8align.pack(matrix)


@pytest.mark.parametrize(
    ("shape", "message"),
    [((3, 32), "even"), ((2, 3, 32), "even"), ((2, 48), "blocks of 32"), ((32,), "matrices")],
)
def test_wrong_shapes_are_refused(shape, message):
    with pytest.raises(ShapeError, match=message):
        q8align.pack(np.zeros(shape, np.float32))


def test_planes_of_the_wrong_size_are_refused():
    with pytest.raises(ShapeError, match="must have the shapes"):
        q8align.pack_into(
            np.ones((4, 32), np.float32), np.empty((2, 32), np.int8), np.empty((4, 2), np.float32)
        )


@pytest.mark.parametrize("shape", [(0, 32), (2, 0)])
def test_empty_matrices(shape):
    assert q8align.unpack(*q8align.pack(np.zeros(shape, np.float32))).shape == shape
