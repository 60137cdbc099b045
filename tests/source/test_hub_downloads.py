"""Plain downloads, over HTTP and Xet, and the caches that other programs leave."""

import contextlib
import functools
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from huggingface_hub import constants, errors, hf_hub_download, snapshot_download

import ggufsmith
from ggufsmith.errors import GgufsmithError, NetworkError, SourceError, UsageError
from support import tiny
from support.folders import WEIGHTS, assert_refused, change_weights, copied, gguf_bytes, shard, weights_of

MODEL = "owner/tiny"
TEMPLATE = "chat_template.jinja"
EITHER_PROTOCOL = pytest.mark.parametrize("xet", [False, True], ids=["http", "xet"])


def tensors(source, **options):
    return gguf_bytes(source, "q8_0", only_tensors=True, **options)


@pytest.fixture
def folder(hub, tmp_path):
    folder = copied(tiny.checkpoint("qwen3_moe", dtype="bf16"), tmp_path)
    (folder / "README.md").write_text("---\nlicense: mit\n---\n")
    hub.publish(MODEL, folder)
    return folder


def republish(hub, folder, **settings):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | settings))
    hub.publish(MODEL, folder)


def cache_files(names, hub_id=MODEL):
    """As transformers does: file by file, with no listing, and with a mark for each that does not exist."""
    for name in names:
        with contextlib.suppress(errors.RemoteEntryNotFoundError):
            path = hf_hub_download(hub_id, name)
    return Path(path).parent


def names_in(folder, *without):
    return sorted(path.name for path in folder.iterdir() if path.name not in without)


def fetched_little(hub, folder):
    return hub.weight_bytes < (folder / WEIGHTS).stat().st_size / 20


@pytest.mark.parametrize("lost", [TEMPLATE, "generation_config.json", "tokenizer_config.json"])
def test_a_partial_cache_without_a_listing_is_refused_until_the_hub_answers(lost, hub, folder, tmp_path):
    cache_files(names_in(folder, lost))
    hub.down = True
    assert_refused(MODEL, tmp_path, NetworkError, f"the cache lacks {MODEL}/{lost}", "502")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        with pytest.raises(NetworkError, match=f"lacks {MODEL}/{lost}.*HF_HUB_OFFLINE"):
            gguf_bytes(MODEL)
    hub.down = False
    hub.refusals["revision"].append(502)
    completed = gguf_bytes(MODEL)
    shutil.rmtree(tmp_path / "cache")
    assert completed == gguf_bytes(MODEL)


def test_a_partial_cache_with_a_listing_is_completed_after_a_failed_request(hub, folder):
    snapshot_download(MODEL, ignore_patterns=[TEMPLATE, WEIGHTS])
    hub.refusals["revision"].append(429)
    assert (folder / TEMPLATE).read_bytes() in gguf_bytes(MODEL).content


@pytest.mark.parametrize("absent", [[], [TEMPLATE, "generation_config.json"]])
def test_a_cache_without_a_listing_that_holds_all_works_offline(absent, hub, folder, tmp_path, monkeypatch):
    for name in absent:
        (folder / name).unlink()
    hub.publish(MODEL, folder)
    cache_files([*absent, *names_in(folder)])
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        notes = []
        offline = gguf_bytes(MODEL, on_note=notes.append)
    assert not [note for note in notes if "cache" in note]
    assert offline == gguf_bytes(MODEL)


@pytest.mark.parametrize("listed", [False, True])
def test_a_cache_without_the_card_converts_with_a_warning(listed, hub, folder, monkeypatch):
    if listed:
        snapshot_download(MODEL, ignore_patterns=["README.md"])
    else:
        cache_files(names_in(folder, "README.md"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert [note for note in ggufsmith.plan(MODEL).notes if "README.md" in note and "licence" in note]


def test_a_whole_download_of_a_base_model_converts_with_a_warning(hub, folder, monkeypatch):
    (folder / TEMPLATE).rename(folder / ".gitattributes")
    hub.publish(MODEL, folder)
    cache_files(names_in(folder))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert [note for note in ggufsmith.plan(MODEL).notes if f"has no {TEMPLATE}" in note]


def test_a_partial_snapshot_given_by_its_path_is_not_taken_for_whole(hub, folder):
    snapshot = cache_files(names_in(folder, TEMPLATE))
    assert [note for note in ggufsmith.plan(snapshot).notes if f"has no {TEMPLATE}" in note]
    snapshot_download(MODEL, allow_patterns=["config.json"])
    with pytest.raises(SourceError, match=f"without {TEMPLATE}; give {MODEL}"):
        ggufsmith.plan(snapshot)


@pytest.mark.parametrize("fault", ["architecture", "shapes", "tokenizer", "output", "text", "other model"])
def test_no_command_downloads_weights_for_a_run_that_is_refused(fault, hub, folder, tmp_path):
    output, text = tmp_path / "model.gguf", tmp_path / "text.txt"
    text.write_text("" if fault == "text" else "Some words. " * 500)
    ggufsmith.convert(tiny.checkpoint("llama") if fault == "other model" else folder, output, "q8_0")
    commands = {
        "convert": lambda: ggufsmith.convert(
            MODEL, text / "x.gguf" if fault == "output" else tmp_path / "x.gguf"
        ),
        "calibrated": lambda: ggufsmith.convert(MODEL, tmp_path / "x.gguf", "q4_0", calibration=text),
        "calibrate": lambda: ggufsmith.calibrate(MODEL, tmp_path / "matrix.gguf", text=text),
        "evaluate": lambda: ggufsmith.evaluate(output, MODEL, text=text),
        "verify": lambda: ggufsmith.verify(output, MODEL),
    }
    if fault == "architecture":
        republish(hub, folder, architectures=["T5Model"], model_type="t5")
    elif fault == "shapes":
        republish(hub, folder, hidden_size=96)
    elif fault == "tokenizer":
        (folder / "tokenizer.json").write_text("{")
        republish(hub, folder)
    chosen = {
        "output": ["convert"],
        "text": ["calibrated", "calibrate", "evaluate"],
        "other model": ["evaluate"],
    }
    for name in chosen.get(fault, commands):
        with pytest.raises(GgufsmithError):
            commands[name]()
    assert fetched_little(hub, folder)


@pytest.mark.parametrize("command", ["verify", "calibrate", "evaluate"])
def test_each_command_that_reads_the_weights_downloads_them_once(command, hub, folder, tmp_path):
    output, text = tmp_path / "model.gguf", tmp_path / "text.txt"
    text.write_text("Some words. " * 500)
    ggufsmith.convert(folder, output, "q8_0")
    if command == "verify":
        assert ggufsmith.verify(output, MODEL).ok
    elif command == "calibrate":
        assert ggufsmith.calibrate(MODEL, tmp_path / "matrix.gguf", text=text, tokens=64, context=32).tensors
    else:
        assert ggufsmith.evaluate(output, MODEL, text=text, tokens=64, context=32).scores
    assert list((tmp_path / "cache").rglob(WEIGHTS))
    assert hub.weight_bytes < 1.1 * (folder / WEIGHTS).stat().st_size


def test_a_stored_head_is_compared_in_full_before_it_is_tied(hub, folder, monkeypatch):
    head = weights_of(folder)["model.embed_tokens.weight"].clone()
    head[-1] += 1
    change_weights(folder, {"lm_head.weight": head})
    republish(hub, folder, tie_word_embeddings=True)
    # The first tile, which a plan trusts, must end before the row that differs.
    monkeypatch.setattr("ggufsmith.source.tiles.TILE_ELEMENTS", head.numel() // 2)
    assert not ggufsmith.plan(MODEL).exact
    assert not list(Path(constants.HF_HUB_CACHE).rglob(WEIGHTS))
    assert tensors(MODEL) == tensors(folder)
    assert ggufsmith.plan(MODEL).exact


def test_a_mirror_that_ignores_ranges_still_serves_a_download(hub, folder, monkeypatch):
    monkeypatch.setattr("ggufsmith.source.hub.remote.SKIP_ALLOWANCE", 0)
    hub.habit = "ignore range"
    assert tensors(MODEL) == tensors(folder)


@pytest.mark.parametrize("status", [429, 502])
@EITHER_PROTOCOL
def test_a_download_survives_a_refusal_of_each_kind_of_request(status, xet, hub, folder, monkeypatch):
    hub.xet, hub.spares_ranges = xet, True
    # huggingface_hub waits a second or more before each of its own further tries.
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    kinds = ["revision", "tree", "resolve", ("resolve", TEMPLATE, "GET"), ("resolve", "config.json", "GET")]
    kinds += ["xet-read-token", "reconstructions", "xorbs"] if xet else [("resolve", WEIGHTS, "HEAD")]
    for kind in kinds:
        hub.refusals[kind].extend([status] * 2)
    hub.faults.extend([(status, {}), "cut"])
    first = gguf_bytes(MODEL, "q8_0")
    assert first.content.endswith(tensors(folder).content)
    assert not any(hub.refusals.values()) and not hub.faults
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert gguf_bytes(MODEL, "q8_0") == first


@EITHER_PROTOCOL
def test_a_refused_address_is_renewed_and_a_lasting_fault_is_named(xet, hub, folder, tmp_path):
    hub.xet, hub.habit = xet, (404, {})
    hub.spares_ranges = True
    assert_refused(MODEL, tmp_path, NetworkError, f"cannot download {MODEL}/{WEIGHTS}", "404", "run again")
    assert not list((tmp_path / "cache").rglob("*.incomplete"))
    hub.habit = None
    hub.faults.append((403, {}))
    assert tensors(MODEL) == tensors(folder)


def test_xet_progress_counts_each_byte_once(hub, folder, tmp_path):
    """Two shards arrive at once, and the third stops halfway for a while."""
    shard(folder)
    hub.xet = True
    hub.publish(MODEL, folder)
    hub.spares_ranges = True
    hub.faults.append("slow")
    seen = []
    assert tensors(MODEL, progress=seen.append) == tensors(folder)
    assert {"reconstructions", "xorbs"} <= {request.kind for request in hub.requests}
    steps = [step.done / step.total for step in seen if step.stage == "downloading"]
    assert steps == sorted(steps) and steps[-1] == 1
    assert steps.count(1) <= 2 < len(steps)


@pytest.mark.skipif(os.name == "nt", reason="Windows has no SIGINT for a child")
@pytest.mark.parametrize(("xet", "flags"), [(False, []), (True, []), (False, ["--remote"])])
def test_ctrl_c_ends_a_stalled_transfer_and_leaves_nothing(xet, flags, hub, folder, tmp_path):
    hub.xet, hub.habit = xet, "stall"
    output = tmp_path / "out" / "model.gguf"
    command = [sys.executable, "-m", "ggufsmith", "convert", MODEL, "--outfile", output, *flags]
    environment = os.environ | hub.environment(tmp_path / "cache") | {"HF_HUB_DOWNLOAD_TIMEOUT": "600"}
    # A shell has its background jobs ignore SIGINT, and their children inherit that.
    heed = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(
        command, env=environment, stderr=subprocess.PIPE, text=True, preexec_fn=heed
    ) as process:
        try:
            assert hub.stalled.wait(60)
            process.send_signal(signal.SIGINT)
            _, said = process.communicate(timeout=60)
        finally:
            process.kill()
    assert process.returncode == 130 and "Traceback" not in said, said
    assert ("xorbs" in {request.kind for request in hub.requests}) == xet
    assert not output.exists() and not list(tmp_path.rglob("*.incomplete"))
    hub.habit = None
    assert tensors(MODEL) == tensors(folder)


def test_an_interrupted_xet_download_lets_go_of_its_file(hub, folder):
    """As in a notebook. A transfer that went on would hold the file's lock against the second run."""

    def interrupt(progress):
        if hub.stalled.is_set():
            raise KeyboardInterrupt

    hub.xet, hub.habit = True, "stall"
    with pytest.raises(KeyboardInterrupt):
        gguf_bytes(MODEL, progress=interrupt)
    hub.habit = None
    assert tensors(MODEL) == tensors(folder)


def test_a_rerun_removes_what_a_killed_download_left(hub, folder, tmp_path):
    blobs = cache_files(["config.json"]).parents[1] / "blobs"
    left = blobs / f"{hub.entry(hub.main[MODEL], WEIGHTS)['oid']}.0123abcd.incomplete"
    others = blobs / "of_another_file.0123abcd.incomplete"
    left.touch(), others.touch()
    gguf_bytes(MODEL)
    assert list(blobs.glob("*.incomplete")) == [others]


@pytest.mark.parametrize(
    "address",
    [
        f"https://huggingface.co/{MODEL}",
        f"https://huggingface.co/{MODEL}/",
        f"huggingface.co/{MODEL}?library=transformers#usage",
        f"https://hf.co/{MODEL}/tree/main",
        f"https://huggingface.co/{MODEL}/blob/main/config.json",
        f"https://huggingface.co/{MODEL}/resolve/main/{WEIGHTS}?download=true",
        f"https://huggingface.co/{MODEL}/discussions/3",
        f"https://huggingface.co/{MODEL}.git",
        f"hf://{MODEL}",
        Path(f"https://huggingface.co/{MODEL}"),
    ],
    ids=str,
)
def test_a_pasted_address_is_its_repository(address, hub, folder):
    """The address is only parsed: every request goes to the endpoint that is set."""
    assert ggufsmith.plan(address).files == ggufsmith.plan(MODEL).files


def test_an_address_carries_its_revision_and_serves_for_each_part(hub, folder):
    old = f"{hub.url}/{MODEL}/tree/{hub.main[MODEL]}"
    republish(hub, folder, hidden_size=96)
    assert ggufsmith.plan(old, config=old, tokenizer=old).files
    assert ggufsmith.estimate(old).origin == "checkpoint"
    with pytest.raises(UsageError, match="names the revision"):
        ggufsmith.plan(old, revision="v2")


@pytest.mark.parametrize(
    ("path", "words"),
    [
        (f"datasets/{MODEL}", "is a dataset"),
        (f"{MODEL}/blob/main/tiny.gguf", "ggufsmith quantize"),
        (f"{MODEL}/tree/main/checkpoints/100", "subfolder"),
        ("", "not the address of a model"),
    ],
)
def test_an_address_of_something_else_is_named(path, words, hub, folder):
    with pytest.raises(SourceError, match=words):
        ggufsmith.plan(f"{hub.url}/{path}")
