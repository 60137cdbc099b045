"""The kernels and threads, on experts in memory."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ggufsmith.quant.engine.paths import PATHS
from ggufsmith.quant.engine.team import Team
from ggufsmith.quant.engine.weights import Experts, split_gate_up
from ggufsmith.quant.errors import NonFiniteError, RangeError, ShapeError
from support.experts import (
    TYPES,
    pack_experts,
    random_call,
    random_experts,
    random_stacks,
    specified_layer,
    write_gguf,
)

pytestmark = pytest.mark.kernels

# (width, hidden): one block, and either side of a whole group of eight.
SIZES = [(32, 32), (224, 288), (544, 256)]


def assert_follows(found, expected):
    """Only f32 rounding may differ. Now and then that tips an inner value to its neighbouring level."""
    errors = np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    assert np.median(errors) < 5e-6 and errors.max() < 5e-3


@pytest.mark.parametrize(("width", "hidden"), SIZES)
@pytest.mark.parametrize("type", TYPES)
def test_layer_follows_the_specification(type, width, hidden):
    experts = random_experts(type, width=width, hidden=hidden)
    call = random_call(experts, 101)
    expected = specified_layer(random_stacks(width=width, hidden=hidden), type, *call)
    assert_follows(Team(2).forward(experts, *call), expected)


@pytest.mark.parametrize(
    ("type", "down_type", "width", "hidden"),
    [
        ("f16", "f16", 37, 21),
        ("f16", "f16", 1, 1),
        ("q8_0", "f16", 44, 64),
        ("q8align", "f16", 300, 32),
        ("q4_0", "q8_0", 64, 96),
        ("f16", "q4_0", 64, 20),
    ],
)
def test_mixed_types_and_widths_that_break_blocks(type, down_type, width, hidden):
    stacks = random_stacks(width=width, hidden=hidden)
    experts = Experts(*map(pack_experts, stacks, (type, type, down_type)))
    call = random_call(experts, 41)
    assert_follows(Team(2).forward(experts, *call), specified_layer(stacks, type, *call, down_type))


@pytest.mark.parametrize(("width", "hidden"), SIZES)
@pytest.mark.parametrize("type", TYPES)
def test_bits_do_not_depend_on_the_path_the_threads_or_the_batch(type, width, hidden, monkeypatch):
    experts = random_experts(type, experts=3, width=width, hidden=hidden)
    call = random_call(experts, 75)
    expected = Team(1).forward(experts, *call)
    for threads in 2, 3, 7:
        assert np.array_equal(Team(threads).forward(experts, *call), expected)
    team = Team(1)
    for tokens in range(13):
        assert np.array_equal(team.forward(experts, *(array[:tokens] for array in call)), expected[:tokens])
    for path in PATHS[1:]:
        monkeypatch.setenv("GGUFSMITH_SIMD", path)
        assert np.array_equal(Team(1).forward(experts, *call), expected)


@pytest.mark.parametrize("type", TYPES[1:])
@pytest.mark.parametrize("tokens", [1, 9])
def test_extreme_codes_do_not_saturate(type, tokens, monkeypatch):
    experts = Experts(*(pack_experts(np.full((1, 256, 256), 2**-7, np.float32), type) for _ in range(3)))
    # No packer of ours writes -128, but a file may hold it.
    for weights in experts.gate, experts.up, experts.down:
        codes = weights.data if type == "q8align" else weights.data.reshape(2048, -1)[:, 2:]
        codes[...] = 0xFF if type == "q4_0" else 0x80
    gate, up, down = (
        weights.dequantize(0).astype(float) for weights in (experts.gate, experts.up, experts.down)
    )
    hidden = np.full((tokens, 256), -127 / 64, np.float32)
    expected = (hidden @ gate.T / (1 + np.exp(-hidden @ gate.T)) * (hidden @ up.T)) @ down.T
    for path in PATHS:
        monkeypatch.setenv("GGUFSMITH_SIMD", path)
        found = Team(1).forward(
            experts, hidden, np.zeros((tokens, 1), np.int32), np.ones((tokens, 1), np.float32)
        )
        np.testing.assert_allclose(found, expected, rtol=1e-3)


def test_silu_is_accurate_over_its_whole_range():
    gate, up, down = np.zeros((3, 1, 32, 32), np.float32)
    gate[0, 0, 0] = up[0, 0, 0] = down[0, 0, 0] = 1
    experts = Experts(*(pack_experts(stack, "q8align") for stack in (gate, up, down)))
    hidden = np.zeros((2003, 32), np.float32)
    hidden[:, 0] = [*np.linspace(-60, 100, 2001), -1e4, 1e4]
    found = Team(1).forward(experts, hidden, np.zeros((2003, 1), np.int32), np.ones((2003, 1), np.float32))
    x = hidden[:, 0].astype(float)
    # The rounding of x itself, a few parts in 1e8, is multiplied by x in the exponential's tail.
    np.testing.assert_allclose(found[:, 0], x * x * np.exp(-np.logaddexp(0, -x)), rtol=2e-5, atol=1e-25)


@pytest.mark.parametrize("type", TYPES)
def test_thousands_of_tokens_and_then_one(type):
    experts, team = random_experts(type), Team(3)
    call = random_call(experts, 2501)
    found = team.forward(experts, *call)
    assert_follows(found, specified_layer(random_stacks(), type, *call))
    assert np.array_equal(team.forward(experts, *(array[-1:] for array in call)), found[-1:])


@pytest.mark.parametrize("type", TYPES)
def test_fused_gate_and_up_are_views(type):
    gate, up, down = random_stacks()
    fused = pack_experts(np.concatenate([gate, up], 1), type)
    experts = Experts(*split_gate_up(fused), pack_experts(down, type))
    call = random_call(experts, 20)
    assert np.shares_memory(experts.up.data, fused.data)
    assert np.array_equal(Team(1).forward(experts, *call), Team(1).forward(random_experts(type), *call))


def test_an_expert_may_be_named_twice_and_absent_ones_add_nothing():
    experts, team = random_experts("q8_0"), Team(1)
    hidden, ids, weights = random_call(experts, 70, used=1)
    repeated = np.hstack([ids, ids - 5, ids, ids + 5])
    found = team.forward(experts, hidden, repeated, weights.repeat(4, 1))
    assert np.array_equal(found, 2 * team.forward(experts, hidden, ids, weights))


@pytest.mark.parametrize("type", TYPES)
def test_bad_values_are_reported_and_leave_the_team_usable(type):
    experts, team = random_experts(type), Team(2)
    hidden, *chosen = random_call(experts, 9)
    expected = team.forward(experts, hidden, *chosen)
    for bad in np.nan, np.inf:
        with pytest.raises(NonFiniteError, match="hidden states"):
            team.forward(experts, np.where(hidden == hidden[8, 63], np.float32(bad), hidden), *chosen)
    with pytest.raises(NonFiniteError if type == "q8align" else RangeError, match="overflow"):
        team.forward(experts, hidden * 1e30, *chosen)
    assert np.array_equal(team.forward(experts, hidden, *chosen), expected)


@pytest.mark.parametrize("part", ["gate", "down"])
def test_a_damaged_scale_is_reported(part):
    experts = random_experts("q8align")
    getattr(experts, part).scales[:, 0, 0] = np.nan
    with pytest.raises(NonFiniteError, match="damaged"):
        Team(1).forward(experts, *random_call(experts, 3))


def test_projections_that_do_not_fit_are_refused():
    gate, up, down = (pack_experts(stack, "q8_0") for stack in random_stacks())
    with pytest.raises(ShapeError, match="do not fit together"):
        Experts(gate, down, up)
    with pytest.raises(ShapeError, match="one type"):
        Experts(gate, pack_experts(random_stacks()[1], "f16"), down)


def test_calls_from_many_threads_take_turns():
    experts, team = random_experts("q4_0"), Team(3)
    calls = [random_call(experts, 1 + seed % 40, seed=seed) for seed in range(200)]
    with ThreadPoolExecutor(6) as pool:
        found = list(pool.map(lambda call: team.forward(experts, *call), calls))
    alone = Team(1)
    assert all(
        np.array_equal(out, alone.forward(experts, *call)) for out, call in zip(found, calls, strict=True)
    )


FORKING = """
import os, sys, threading
import numpy as np
import ggufsmith

engine = ggufsmith.load_engine(sys.argv[1], threads=3)
call = 0, np.ones((300, 64), np.float32), np.eye(300, 5, dtype=np.float32)
expected = engine.forward(*call)

def keep_busy():
    while True:
        engine.forward(*call)

if hasattr(os, "fork"):
    threading.Thread(target=keep_busy, daemon=True).start()
    for _ in range(5):
        if (child := os.fork()) == 0:
            os._exit(int(not np.array_equal(engine.forward(*call), expected)))
        assert os.waitpid(child, 0)[1] == 0
os._exit(0)
"""


def test_a_fork_in_the_middle_of_a_call(tmp_path):
    command = [sys.executable, "-c", FORKING, write_gguf(tmp_path / "model.gguf")]
    assert subprocess.run(command, timeout=300).returncode == 0


def test_pinning_binds_the_workers_and_frees_the_caller():
    if sys.platform != "linux":
        with pytest.raises(OSError):
            Team(1, [60000])
        return
    allowed, before = os.sched_getaffinity(0), set(os.listdir("/proc/self/task"))
    experts, team = random_experts("q8_0"), Team(3, [max(allowed)])
    workers = set(os.listdir("/proc/self/task")) - before
    call = random_call(experts, 30)
    assert np.array_equal(team.forward(experts, *call), Team(1).forward(experts, *call))
    assert [os.sched_getaffinity(int(worker)) for worker in workers] == [{max(allowed)}] * 2
    assert os.sched_getaffinity(0) == allowed
