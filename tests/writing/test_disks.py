"""Other people's storage, and the files that they keep on it."""

import errno
import fcntl
import os
import shutil
import signal
from pathlib import Path

import psutil
import pytest

import ggufsmith
from ggufsmith.base import interrupts
from support import tiny


@pytest.fixture(scope="module")
def source():
    return tiny.checkpoint("llama")


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def refusing(code):
    def refuse(*arguments, **keywords):
        raise OSError(code, os.strerror(code))

    return refuse


def each_command(source, text, folder):
    """Every command that writes, over an earlier output. Gives each one's notes."""
    folder.mkdir()
    for name in "a.gguf", "q.gguf", "im.gguf", "c.gguf":
        os.close(os.open(folder / name, os.O_CREAT, 0o600))
    yield ggufsmith.convert(source, folder / "a.gguf", target_bpw=9).notes
    yield ggufsmith.convert(source, folder / "c.gguf", "q4_0", calibration=text, calibration_tokens=64).notes
    yield ggufsmith.edit(folder / "a.gguf", folder / "q.gguf", set={"general.name": "New"}).notes
    yield ggufsmith.calibrate(source, folder / "im.gguf", text=text, tokens=64).notes
    yield ggufsmith.restore(folder / "a.gguf", folder / "back").notes


WRITTEN = ["a.gguf", "a.recipe.toml", "back", "c.gguf", "im.gguf", "q.gguf"]


def test_storage_with_no_locks_permissions_sync_or_free_space(source, text, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    monkeypatch.setattr(fcntl, "flock", refusing(errno.ENOSYS))
    monkeypatch.setattr(os, "fdatasync", refusing(errno.EINVAL), raising=False)
    for call in "chmod", "utime":
        monkeypatch.setattr(os, call, refusing(errno.EPERM))
    said = [" ".join(notes) for notes in each_command(source, text, tmp_path / "out")]
    assert all("cannot lock" in notes and "no free space" in notes for notes in said)
    assert all("permissions" in notes for notes in said[:-1])
    assert names(tmp_path / "out") == WRITTEN and ggufsmith.verify(tmp_path / "out" / "q.gguf", source).ok


def test_storage_that_neither_deletes_nor_renames_an_open_file(source, text, tmp_path, monkeypatch):
    def as_on_windows(call):
        def guarded(*paths, dir_fd=None):
            folder = os.readlink(f"/proc/self/fd/{dir_fd}") if dir_fd else ""
            held = [Path(file.path) for file in psutil.Process().open_files()]
            if any(file.is_relative_to(Path(folder, path)) for path in paths for file in held):
                raise PermissionError(errno.EACCES, "The file is in use")
            return call(*paths, **({"dir_fd": dir_fd} if dir_fd else {}))

        return guarded

    for call in "unlink", "replace", "rename":
        monkeypatch.setattr(os, call, as_on_windows(getattr(os, call)))
    list(each_command(source, text, tmp_path / "out"))
    ggufsmith.edit(tmp_path / "out" / "a.gguf", set={"general.name": "In place"})
    assert names(tmp_path / "out") == WRITTEN


def test_a_replaced_set_keeps_its_permissions(source, tmp_path):
    for file in ggufsmith.convert(source, tmp_path / "m.gguf", split_max_tensors=8).files:
        file.path.chmod(0o640)
    ggufsmith.convert(source, tmp_path / "m.gguf", "q8_0", split_max_tensors=8)
    assert [path.stat().st_mode & 0o777 for path in tmp_path.iterdir()] == [0o640] * 3


def test_only_a_recipe_that_we_saved_and_nobody_changed_is_replaced(source, tmp_path):
    def saved(bits, **options):
        return ggufsmith.convert(source, tmp_path / "m.gguf", target_bpw=bits, **options)

    (usual,) = saved(9).recipes
    assert saved(7).recipes == (usual,)
    usual.write_text(mine := "# Mine now.\n" + usual.read_text())
    for bits in 9, 8:
        result = saved(bits)
        assert result.recipes == (tmp_path / "m.recipe-2.toml",) and usual.read_text() == mine
    assert any("m.recipe-2.toml" in note for note in result.notes)
    again = ggufsmith.plan(source, tmp_path / "again.gguf", recipe=result.recipes[0])
    assert [each.type for each in again.tensors] == [each.type for each in result.tensors]


def test_files_named_like_our_own_survive(source, text, tmp_path):
    mine = ["m.gguf.lock", "m.gguf.finished", "m-00001-of-00003.gguf.earlier", "m.gguf.calibration/text.txt"]
    (tmp_path / "m.gguf.calibration").mkdir()
    for name in mine:
        (tmp_path / name).write_text("mine")
    for _ in range(2):
        notes = ggufsmith.convert(source, tmp_path / "m.gguf", split_max_tensors=8).notes
    assert any("m.gguf.calibration" in note and ".earlier" in note for note in notes)
    with pytest.raises(ggufsmith.UsageError, match=r"Move .*text\.txt"):
        ggufsmith.convert(source, tmp_path / "m.gguf", "q4_0", calibration=text)
    assert {(tmp_path / name).read_text() for name in mine} == {"mine"}


def test_the_hidden_files_of_release_0_1_are_swept(source, tmp_path):
    path = ggufsmith.convert(source, tmp_path / "m.gguf").path
    (tmp_path / ".m.gguf.0123abcd.tmp").touch()
    (tmp_path / "back" / ".back.0123abcd.tmp").mkdir(parents=True)
    ggufsmith.edit(path, set={"general.name": "New"})
    ggufsmith.restore(path, tmp_path / "back")
    assert not list(tmp_path.rglob(".*"))


def test_the_longest_name_works(source, tmp_path):
    path = ggufsmith.convert(source, tmp_path / ("é" * 125 + ".gguf")).path
    ggufsmith.edit(path, set={"general.name": "New"})
    assert list(tmp_path.iterdir()) == [path]


def test_one_model_has_one_writer_whatever_the_command(source, tmp_path):
    whole = ggufsmith.convert(source, tmp_path / "whole.gguf").path

    def intrude(progress):
        with pytest.raises(ggufsmith.OutputError, match="Another run is writing"):
            ggufsmith.edit(whole, tmp_path / "m.gguf", set={"general.name": "New"})

    ggufsmith.convert(source, tmp_path / "m.gguf", split_max_tensors=8, progress=intrude)


def test_a_signal_waits_for_the_end_of_a_held_step():
    steps = []
    with interrupts.raised(), pytest.raises(KeyboardInterrupt) as raised, interrupts.held(done="Done."):
        signal.raise_signal(signal.SIGTERM)
        steps.append("after the signal")
    assert steps and raised.value.__notes__ == ["Done."]


@pytest.mark.parametrize("outtype", ["f32", "q8_0"])
def test_the_size_of_a_split_counts_its_header(outtype, source, tmp_path):
    whole = ggufsmith.plan(source, tmp_path / "m.gguf", outtype)
    largest = max(tensor.size for tensor in whole.tensors)
    for limit in (*range(largest + 512, whole.size, whole.size // 12), whole.size - 1, whole.size):
        plan = ggufsmith.plan(source, tmp_path / "m.gguf", outtype, split_max_size=limit)
        assert max(file.size for file in plan.files) <= limit
        assert (len(plan.files) == 1) == (limit == whole.size)
    notes = ggufsmith.plan(source, tmp_path / "m.gguf", outtype, split_max_size=largest).notes
    assert any("exceed --split-max-size" in note for note in notes)
