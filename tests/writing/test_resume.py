import errno
import functools
import os
import random
import shutil
import signal
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest

import ggufsmith
from ggufsmith.base import atomic, system
from ggufsmith.planning import planner
from ggufsmith.planning.work import Target
from ggufsmith.source.local import LocalFile
from ggufsmith.writing import partial
from support import dying, tiny, vision
from support.adapters import trained
from support.mtp import with_mtp


@pytest.fixture(scope="module")
def source():
    return tiny.checkpoint("dbrx", wide=True, dtype="bf16")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def die(source, path, call, *flags, sent=signal.SIGKILL):
    command = [sys.executable, dying.__file__, call, int(sent), source, "--outfile", path, *flags]
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)


def fill_the_disk_after(monkeypatch, writes):
    left, write_at = iter(range(writes)), system.write_at

    def write(descriptor, buffer, offset):
        # A progress record overwrites blocks that the file has already.
        if not isinstance(buffer, bytes) and next(left, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write_at(descriptor, buffer, offset)

    monkeypatch.setattr(system, "write_at", write)


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        (("--outtype", "f32"), {"outtype": "f32"}),
        (
            ("--outtype", "q8align,q4_0", "--split-max-size", "3M"),
            {"outtype": "q8align,q4_0", "split_max_size": "3M"},
        ),
    ],
)
def test_kills_at_seeded_points_resume_to_the_same_bytes(flags, options, source, tmp_path):
    calls = int(die(source, tmp_path / "clean" / "model.gguf", -1, *flags).stdout.split()[-1])
    expected = contents(tmp_path / "clean")
    resumed = []
    for call in random.Random(1).sample(range(calls * 9 // 10), 10):
        folder = tmp_path / str(call)
        assert die(source, folder / "model.gguf", call, *flags).returncode == -signal.SIGKILL
        left = contents(folder)
        assert all(data == expected[name] for name, data in left.items() if name.endswith(".gguf"))
        result = ggufsmith.convert(source, folder / "model.gguf", **options)
        assert contents(folder) == expected
        written = sum(
            np.count_nonzero(np.frombuffer(data, np.uint8))
            for name, data in left.items()
            if ".partial" in name
        )
        assert written - result.resumed_bytes <= dying.MAX_UNRECORDED_BYTES
        resumed.append(result.resumed_bytes)
    assert sum(map(bool, resumed)) >= 5


@pytest.mark.parametrize("rename", [1, 4, 7, 11])
def test_a_kill_among_the_last_renames_costs_no_work(rename, tmp_path):
    source, options = tiny.checkpoint("llama"), {"outtype": "f16,q8_0", "split_max_tensors": 8}
    clean = ggufsmith.convert(source, tmp_path / "clean" / "model.gguf", **options)
    assert len(clean.files) == 6
    path = tmp_path / "out" / "model.gguf"
    ggufsmith.convert(source, path, **options, model_name="Earlier")
    flags = ("--outtype", "f16,q8_0", "--split-max-tensors", 8)
    assert die(source, path, f"replace:{rename}", *flags).returncode == -signal.SIGKILL
    result = ggufsmith.convert(source, path, **options)
    assert contents(path.parent) == contents(tmp_path / "clean")
    assert result.resumed_bytes == sum(tensor.size for tensor in result.tensors)


@pytest.mark.parametrize("kind", ["projector", "draft", "adapter"])
def test_companions_and_adapters_resume_to_the_same_bytes(kind, tmp_path, monkeypatch):
    if kind == "adapter":
        trained(tiny.load(tiny.checkpoint("llama")), tmp_path / "adapter", target_modules="all-linear")
        write = functools.partial(ggufsmith.convert_lora, tmp_path / "adapter")
    else:
        source = with_mtp("qwen3_5_text", tmp_path)[0] if kind == "draft" else vision.checkpoint("qwen3_vl")
        write = functools.partial(ggufsmith.convert, source, outtype="q8_0", companions=True)
    clean = write(tmp_path / "clean" / "m.gguf")
    assert clean.files[-1].kind == kind
    # Each tensor takes a write, so the disk fills once in the first file and once in the last.
    for writes in len(clean.tensors) // 3, len(clean.tensors) - 4:
        path = tmp_path / str(writes) / "m.gguf"
        with monkeypatch.context() as patch, pytest.raises(ggufsmith.OutputError):
            fill_the_disk_after(patch, writes)
            write(path, threads=1)
        assert not list(path.parent.glob("*.gguf"))
        assert write(path).resumed_bytes > 0
        assert contents(path.parent) == contents(tmp_path / "clean")


def test_an_earlier_file_is_not_taken_for_the_killed_runs(tmp_path):
    source, path = shutil.copytree(tiny.checkpoint("llama"), tmp_path / "source"), tmp_path / "model.gguf"
    earlier = ggufsmith.convert(source, path, "f32").path.read_bytes()
    weights = (source / "model.safetensors").read_bytes()
    (source / "model.safetensors").write_bytes(weights[:-64] + bytes(64))
    assert die(source, path, "replace:0", "--outtype", "f32").returncode == -signal.SIGKILL
    (tmp_path / "model.gguf.partial").unlink()
    assert ggufsmith.convert(source, path, "f32").resumed_bytes == 0
    assert path.read_bytes() != earlier


@pytest.mark.parametrize("options", [{}, {"split_max_tensors": 8}])
def test_a_refused_rename_keeps_the_work(options, tmp_path, monkeypatch):
    arguments, publish = (tiny.checkpoint("llama"), tmp_path / "out" / "model.gguf", "q8_0"), atomic.publish
    first = ggufsmith.plan(*arguments, **options).path

    def refuse_the_last(temporary, path):
        # As Windows does while llama.cpp has the earlier file open.
        if path == first:
            raise PermissionError(errno.EACCES, "The file is in use")
        publish(temporary, path)

    with monkeypatch.context() as patch, pytest.raises(ggufsmith.OutputError, match="in use") as raised:
        patch.setattr(atomic, "publish", refuse_the_last)
        ggufsmith.convert(*arguments, **options)
    assert "finished work is kept" in raised.value.__notes__[0]
    assert {path.suffix for path in first.parent.iterdir()} == {".partial"}
    result = ggufsmith.convert(*arguments, **options)
    assert result.resumed_bytes == sum(tensor.size for tensor in result.tensors)
    ggufsmith.convert(arguments[0], tmp_path / "clean" / "model.gguf", "q8_0", **options)
    assert contents(first.parent) == contents(tmp_path / "clean")


def test_a_source_that_fails_for_a_while_keeps_the_work(source, tmp_path, monkeypatch):
    left, read_into = iter(range(60)), LocalFile.read_into

    def read(*arguments):
        if next(left, None) is None:
            raise ggufsmith.SourceError("Stale file handle")
        read_into(*arguments)

    with monkeypatch.context() as patch, pytest.raises(ggufsmith.SourceError, match="Stale"):
        patch.setattr(LocalFile, "read_into", read)
        ggufsmith.convert(source, tmp_path / "model.gguf", "q8_0")
    assert ggufsmith.convert(source, tmp_path / "model.gguf", "q8_0").resumed_bytes


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_says_where_the_work_lies(sent, source, tmp_path):
    path = tmp_path / "model.gguf"
    path.write_bytes(b"earlier")
    done = die(source, path, 40, "--outtype", "f32", sent=sent)
    assert done.returncode == 130 and "Traceback" not in done.stderr
    assert f"MB of finished work is kept in {path}.partial" in done.stderr
    assert path.read_bytes() == b"earlier"
    assert not partial.partial_path(Target(path, path, b"", 0)).read_bytes().startswith(b"GGUF")


def test_a_full_disk_keeps_the_work_and_the_next_run_skips_it(source, tmp_path, monkeypatch):
    expected = ggufsmith.convert(source, tmp_path / "clean.gguf", "q8_0").path.read_bytes()
    with (
        monkeypatch.context() as patch,
        pytest.raises(ggufsmith.OutputError, match="No space left") as raised,
    ):
        fill_the_disk_after(patch, 60)
        ggufsmith.convert(source, tmp_path / "model.gguf", "q8_0", threads=1)
    assert "model.gguf.partial" in raised.value.__notes__[0]
    # Starting afresh would take more writes than this.
    fill_the_disk_after(monkeypatch, 40)
    assert ggufsmith.convert(source, tmp_path / "model.gguf", "q8_0").path.read_bytes() == expected


@pytest.mark.parametrize("change", ["source", "option", "version", "damage"])
def test_any_change_starts_afresh_and_says_so(change, source, tmp_path, monkeypatch):
    source, path, outtype = shutil.copytree(source, tmp_path / "source"), tmp_path / "model.gguf", "f16"
    with monkeypatch.context() as patch, pytest.raises(ggufsmith.OutputError):
        fill_the_disk_after(patch, 60)
        ggufsmith.convert(source, path, outtype)
    if change == "source":
        weights = (source / "model.safetensors").read_bytes()
        (source / "model.safetensors").write_bytes(weights[:50_000] + bytes(len(weights) - 50_000))
    elif change == "option":
        outtype = "bf16"
    elif change == "version":
        monkeypatch.setattr(planner, "__version__", "99")
    else:
        with (tmp_path / "model.gguf.partial").open("r+b") as file:
            file.seek(-20, os.SEEK_END)
            file.write(b"\x7f")
    result = ggufsmith.convert(source, path, outtype)
    assert result.resumed_bytes == 0 and any("started afresh" in note for note in result.notes)
    assert path.read_bytes() == ggufsmith.convert(source, tmp_path / "clean.gguf", outtype).path.read_bytes()


def test_version_1_of_the_progress_record(tmp_path):
    target, key = Target(tmp_path / "a.gguf", tmp_path / "a.gguf", b"", 64), bytes(range(16))
    for version, expected in ((1, (7, 4096)), (2, None)):
        body = b"GGSMPART" + struct.pack("<I", version) + key + struct.pack("<qq", 7, 4096)
        (tmp_path / "a.gguf.partial").write_bytes(bytes(64) + body + struct.pack("<I", zlib.crc32(body)))
        assert partial.recorded_position(target, key) == expected
