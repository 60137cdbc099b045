"""Random chains of views, held against the same operations in numpy."""

import math
import pickle

import numpy as np
import pytest

from ggufsmith.archs import view_inversion
from ggufsmith.archs.view import Source, computed, concat, stack
from ggufsmith.planning.block_copies import as_blocks
from ggufsmith.source import tiles, view_reading
from ggufsmith.source.stored import Stored


class InMemory(Stored):
    def __init__(self, array, native=None):
        self.rows = np.ascontiguousarray(array).reshape(-1, array.shape[-1])
        self.shape, self.dtype, self.type = array.shape, "f32", native
        self.rows_read = 0

    @property
    def native(self):
        return self.type

    def read(self, start, stop, scratch):
        assert 0 <= start < stop <= len(self.rows)
        self.rows_read += stop - start
        return self.rows[start:stop]


def random_shape(random, size):
    shape = []
    for _ in range(random.integers(0, 4)):
        shape.append(int(random.choice([d for d in range(1, size + 1) if size % d == 0][:6])))
        size //= shape[-1]
    return tuple(random.permutation([*shape, size]).tolist())


def random_step(random, view, array):
    """One operation that loses no element."""
    axis = int(random.integers(array.ndim))
    extent = array.shape[axis]
    match random.integers(5):
        case 0:
            axes = random.permutation(array.ndim).tolist()
            return view.permute(*axes), array.transpose(axes)
        case 1 if extent > 1:
            cut = int(random.integers(1, extent))
            first, second = view.split(axis, cut, extent - cut)
            return concat([second, first], axis), np.roll(array, -cut, axis)
        case 2 if extent % 2 == 0:
            halves = [view.slice(axis, start, extent, 2) for start in (1, 0)]
            return stack(halves), np.stack([array.take(range(start, extent, 2), axis) for start in (1, 0)])
        case 3:
            return view.map(np.negative, np.negative), -array
    shape = random_shape(random, array.size)
    return view.reshape(*shape), array.reshape(shape)


def random_chain(seed):
    random = np.random.default_rng(seed)
    source = np.arange(360, dtype=np.float32).reshape(random_shape(random, 360))
    view, array = Source("source", source.shape), source
    for _ in range(random.integers(1, 6)):
        view, array = random_step(random, view, array)
    return random, source, view, array


def test_any_box_of_any_view_equals_numpy():
    for seed in range(300):
        random, source, view, array = random_chain(seed)
        stored = {"source": InMemory(source)}
        assert np.array_equal(view_reading.read(view, stored), array), seed
        for _ in range(4):
            box = tuple(tuple(sorted(random.choice(n + 1, 2, replace=False).tolist())) for n in array.shape)
            expected = array[tuple(slice(*limits) for limits in box)]
            assert np.array_equal(view_reading.read(view, stored, box), expected), (seed, box)


def test_inverting_a_view_gives_its_source_back():
    for seed in range(300):
        _, source, view, array = random_chain(seed)
        views = pickle.loads(pickle.dumps({"output": view}))
        back = view_inversion.invert(views)["source"]
        assert np.array_equal(view_reading.read(back, {"output": InMemory(array)}), source), seed


def test_a_source_that_is_used_in_part_is_not_restored():
    fused = Source("fused", (4, 6))
    views = {"gate": fused.slice(0, 0, 2), "again": fused.slice(0, 1, 3), "norm": Source("norm", (6,))}
    assert list(view_inversion.invert(views)) == ["norm"]


@pytest.mark.parametrize("transposed", [False, True])
def test_tiles_cover_a_stack_and_read_each_source_row_once(transposed, monkeypatch):
    monkeypatch.setattr(tiles, "TILE_ELEMENTS", 5000)
    stored = {"experts": InMemory(np.zeros((3 * 768, 40), np.float32))}
    view = Source("experts", (3 * 768, 40)).reshape(3, 768, 40)
    view = view.transposed() if transposed else view
    covered = np.zeros(view.shape, int)
    for box in tiles.tiles(view):
        covered[tuple(slice(*limits) for limits in box)] += 1
        assert math.prod(view_reading.read(view, stored, box).shape) <= 256 * 40
    assert view_reading.is_transposed(view) == transposed
    assert (covered == 1).all()
    assert stored["experts"].rows_read == 3 * 768


def test_blocks_are_copied_only_where_they_stay_whole():
    stored = {"a": InMemory(np.zeros((64, 128), np.float32), native="q4_0")}
    source = Source("a", (64, 128))
    assert as_blocks(source.slice(0, 1, 64, 2), stored, "q4_0").shape == (32, 72)
    assert as_blocks(source.slice(1, 32, 96), stored, "q4_0").picked == range(18, 54)
    assert as_blocks(source, stored, "q8_0") is None
    for broken in (source.transposed(), source.slice(1, 16, 48), source.map(np.negative, np.negative)):
        assert as_blocks(broken, stored, "q4_0") is None


@pytest.mark.parametrize(
    "make",
    [
        lambda view: view.reshape(5, -1),
        lambda view: view.permute(0, 0),
        lambda view: view.slice(0, 2, 9),
        lambda view: view.split(1, 2, 2),
        lambda view: stack([view, view.transposed()]),
        lambda view: concat([view, view.transposed()]),
        lambda view: computed(np.zeros(1 << 21)),
    ],
)
def test_an_impossible_view_is_refused_when_it_is_declared(make):
    with pytest.raises(ValueError, match=r"cannot|permutation|at most"):
        make(Source("a", (4, 6)))
