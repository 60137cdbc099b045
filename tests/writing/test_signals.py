"""Every command that writes leaves the old or the new after any signal, and its rerun leaves nothing else."""

import random
import shutil
from signal import SIGHUP, SIGINT, SIGKILL, SIGTERM

import pytest

import ggufsmith
from support import signals, tiny

POINTS = 20
SPLIT = "--split-max-tensors 8"
TEXT = "--text {text} --threads 1"
# The command that makes the old output, if there is one, and the command under test.
COMMANDS = {
    "convert": (
        "convert {m} --outfile {o}/m.gguf --outtype f16",
        "convert {m} --outfile {o}/m.gguf --outtype q8_0",
    ),
    "convert to splits": (
        f"convert {{m}} --outfile {{o}}/m.gguf --outtype f16 {SPLIT}",
        f"convert {{m}} --outfile {{o}}/m.gguf --outtype q8_0 {SPLIT}",
    ),
    "convert to ranks": (
        "convert {m} --outfile {o}/m.gguf --outtype f16 --tp 2",
        "convert {m} --outfile {o}/m.gguf --outtype bf16 --tp 2",
    ),
    "convert with a recipe": (
        "convert {m} --outfile {o}/m.gguf --target-bpw 9",
        "convert {m} --outfile {o}/m.gguf --target-bpw 7",
    ),
    "convert with calibration": (
        "convert {m} --outfile {o}/m.gguf --outtype f16",
        "convert {one_layer} --outfile {o}/m.gguf --outtype q4_0 --threads 1 "
        "--calibration {text} --calibration-tokens 64",
    ),
    "quantize": (f"quantize {SPLIT} {{g}} {{o}}/m.gguf f16", f"quantize {SPLIT} {{g}} {{o}}/m.gguf q8_0"),
    "edit in place": ("edit {g} --name Old -o {o}/m.gguf", "edit {o}/m.gguf --name New"),
    "edit to splits": (
        f"convert {{m}} --outfile {{o}}/m.gguf --outtype q8_0 {SPLIT}",
        "edit {splits} --name New -o {o}/m.gguf",
    ),
    "restore to a new folder": (None, "restore {g} {o}/back --max-shard-size 100KB"),
    "restore to an empty folder": (None, "restore {g} {o} --max-shard-size 100KB"),
    "calibrate": (
        f"calibrate {{m}} -o {{o}}/im.gguf {TEXT} --calibration-tokens 32",
        f"calibrate {{m}} -o {{o}}/im.gguf {TEXT} --calibration-tokens 64",
    ),
    "evaluate": (
        f"evaluate {{g}} {{m}} --table {{o}}/t.md --plot {{o}}/p.png {TEXT} --tokens 32 --context 32",
        f"evaluate {{splits}} {{m}} --table {{o}}/t.md --plot {{o}}/p.png {TEXT} --tokens 32 --context 32",
    ),
}


@pytest.fixture(scope="module")
def run():
    with signals.warm_process() as run:
        yield run


@pytest.fixture(scope="module")
def inputs(text, tmp_path_factory):
    folder, source = tmp_path_factory.mktemp("inputs"), tiny.checkpoint("llama")
    short = folder / "text.txt"
    short.write_text(text.read_text("utf-8")[:2000], "utf-8")
    return {
        "m": source,
        "one_layer": tiny.checkpoint("llama", num_hidden_layers=1),
        "g": ggufsmith.convert(source, folder / "whole.gguf", "f32").path,
        "splits": ggufsmith.convert(source, folder / "split.gguf", "f16", split_max_tensors=8).path,
        "text": short,
    }


@pytest.fixture
def spelled(inputs, tmp_path):
    return lambda command: [word.format(o=tmp_path / "out", **inputs) for word in command.split()]


def contents(folder):
    found = folder.rglob("*")
    return {str(path.relative_to(folder)): path.is_dir() or hash(path.read_bytes()) for path in found}


def is_from(one, left, names):
    return all(left[name] == one.get(name) for name in names)


@pytest.mark.parametrize("name", COMMANDS)
def test_signals_and_kills_at_seeded_points(name, run, spelled, tmp_path):
    (earlier, command), out = COMMANDS[name], tmp_path / "out"
    out.mkdir()
    if earlier:
        run(signals.in_process, spelled(earlier))
    old = contents(shutil.copytree(out, tmp_path / "old"))

    def start_over():
        shutil.rmtree(out)
        shutil.copytree(tmp_path / "old", out)

    run(signals.in_process, spelled(command))
    new = contents(out)
    start_over()
    calls = len(run(signals.forked, spelled(command)).calls)
    # Most points lie among the last calls, which publish. After the very last the run is over.
    seeded, late = random.Random(name), range(max(0, calls - 30), calls - 1)
    points = seeded.sample(late, min(len(late), 14))
    points += seeded.choices(range(calls - 1), k=POINTS - len(points))
    for turn, point in enumerate(points):
        start_over()
        sent = (SIGKILL, SIGINT, SIGKILL, SIGTERM, SIGKILL, SIGHUP)[turn % 6]
        ended = run(signals.forked, spelled(command), {point: sent, point + seeded.randint(1, 6): SIGINT})
        where = f"{sent!r} after call {point} of {calls}: {ended.said}"
        assert ended.status == (-SIGKILL if sent == SIGKILL else 130), where
        left = contents(out)
        standing = left.keys() & new.keys()
        models = {each for each in standing if each.endswith(".gguf")}
        assert all(left[each] in (old.get(each), new[each]) for each in standing), where
        assert is_from(old, left, models) or is_from(new, left, models), where
        if sent != SIGKILL or len(old) == 1:
            assert standing in (old.keys(), new.keys()), where
        if standing & {"m-00001-of-00003.gguf", "config.json", "back"}:
            assert standing == new.keys(), where
        if sent != SIGKILL:
            unsaid = [each for each in left.keys() - standing if each.split("/")[0] not in ended.said]
            assert all(each.endswith(".partial") and "kept in" in ended.said for each in unsaid), where
        run(signals.in_process, spelled(command))
        assert contents(out) == new, where


@pytest.mark.parametrize("first", ["convert to splits", "edit to splits"])
@pytest.mark.parametrize("rename", [0, 2, 4])
def test_a_rerun_in_other_splits_brings_back_the_old_set_and_names_it(first, rename, run, spelled, tmp_path):
    (earlier, command), out = COMMANDS[first], tmp_path / "out"
    run(signals.in_process, spelled(earlier))
    calls = run(signals.forked, spelled(command)).calls
    run(signals.in_process, spelled(earlier))
    old = contents(out)
    point = [number for number, call in enumerate(calls) if call == "replace"][rename]
    assert run(signals.forked, spelled(command), {point: SIGKILL}).status == -SIGKILL
    again = run(signals.forked, spelled("convert {m} --outfile {o}/m.gguf --split-max-tensors 11"))
    left = contents(out)
    assert again.status == 0 and all(name in again.said for name in old) and is_from(old, left, old)
    assert sorted(left.keys() - old.keys()) == ["m-00001-of-00002.gguf", "m-00002-of-00002.gguf"]


def test_an_edit_killed_at_its_very_end_can_be_run_again(run, spelled, tmp_path):
    copy, remove = (
        spelled("edit {g} --name Old -o {o}/m.gguf"),
        spelled("edit {o}/m.gguf --remove general.name"),
    )
    run(signals.in_process, copy)
    point = run(signals.forked, remove).calls.index("replace")
    new = contents(tmp_path / "out")
    run(signals.in_process, copy)
    assert run(signals.forked, remove, {point: SIGKILL}).status == -SIGKILL
    assert run(signals.forked, remove).status == 0 and contents(tmp_path / "out") == new


def test_a_hang_up_under_nohup_is_ignored(run, spelled):
    assert run(signals.forked, spelled(COMMANDS["convert"][1]), {9: SIGHUP}, ignored=[SIGHUP]).status == 0


def test_hundreds_of_splits_need_few_descriptors(run, spelled, tmp_path):
    source, out = tiny.checkpoint("llama", num_hidden_layers=33), tmp_path / "out"
    first = out / "m-00001-of-00300.gguf"
    for command in (
        ["convert", source, "--outfile", out / "m.gguf", "--split-max-tensors", 1, "--threads", 64],
        ["edit", first, "--name", "New", "-o", out / "edited.gguf"],
        ["quantize", "--keep-split", first, out / "quantized.gguf", "q8_0"],
        ["restore", first, tmp_path / "back", "--max-shard-size", "1KB"],
        ["verify", first, tmp_path / "back"],
    ):
        ended = run(signals.forked, command, open_files=256)
        assert ended.status == 0, ended.said
    assert len(list(out.iterdir())) == 900
