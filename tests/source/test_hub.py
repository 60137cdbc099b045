"""Hub ids, downloaded or streamed, against a hub on loopback."""

import pickle
import shutil
import subprocess
import sys

import pytest
import torch
from huggingface_hub import constants

import ggufsmith
from ggufsmith.errors import NetworkError, OutputError, SourceError
from ggufsmith.source.hub import client, remote
from support import tiny
from support.folders import (
    WEIGHTS,
    assert_refused,
    change_json,
    change_weights,
    copied,
    gguf_bytes,
    set_weights,
    shard,
    weights_of,
)
from support.hub import TOKEN
from support.matching import assert_same_tensors
from support.opening import open_checkpoint
from support.quantizers import bitsandbytes_4bit, compressed, fp8, gptq, quantized_copies

MODEL = "owner/tiny"
NORM = "model.norm.weight"
EITHER_WAY = pytest.mark.parametrize("streamed", [False, True], ids=["downloaded", "streamed"])


def tensors(source, **options):
    return gguf_bytes(source, "q8_0", only_tensors=True, **options)


@pytest.fixture
def folder(hub, tmp_path):
    sharded = copied(tiny.checkpoint("qwen3_moe", dtype="bf16"), tmp_path)
    shard(sharded)
    hub.publish(MODEL, sharded)
    return sharded


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir() if path.suffix in (".safetensors", ".bin"))


def test_downloads_only_what_is_needed_and_reports_it(hub, folder, capfd):
    needed = size_of(folder)
    for name in ("pytorch_model.bin", "consolidated.safetensors", "plot.png"):
        (folder / name).write_bytes(b"unused")
    hub.publish(MODEL, folder)
    seen = []
    assert tensors(MODEL, progress=seen.append) == tensors(folder)
    assert needed <= hub.weight_bytes < 1.01 * needed
    assert "plot.png" not in {request.name for request in hub.requests}
    steps = [(step.done, step.total) for step in seen if step.stage == "downloading"]
    assert steps == sorted(steps)
    assert steps[-1] == (needed, needed)
    assert capfd.readouterr() == ("", "")


def test_a_cached_model_costs_one_request_and_works_without_the_hub(hub, folder, monkeypatch):
    first = gguf_bytes(MODEL)
    hub.requests.clear()
    assert gguf_bytes(MODEL) == first
    assert len(hub.requests) == 1
    hub.down = True
    notes = []
    open_checkpoint(MODEL, notes=notes)
    assert "cached commit" in notes[0]
    assert gguf_bytes(MODEL) == first
    hub.down = False
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert gguf_bytes(MODEL) == first
    assert len(hub.requests) == 1


@pytest.mark.parametrize("lost", ["chat_template.jinja", "model-00002-of-00003.safetensors"])
def test_an_incomplete_cache_is_not_taken_for_the_repository(lost, hub, folder, tmp_path, monkeypatch):
    gguf_bytes(MODEL)
    next((tmp_path / "cache").rglob(lost)).unlink()
    hub.down = True
    assert_refused(MODEL, tmp_path, NetworkError, f"the cache lacks {MODEL}/{lost}", "502")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(NetworkError, match=f"lacks {MODEL}/{lost}, and HF_HUB_OFFLINE"):
        gguf_bytes(MODEL)


@EITHER_WAY
def test_follows_the_branch_unless_a_revision_is_given(streamed, hub, folder, tmp_path):
    old_commit, old = hub.main[MODEL], tensors(MODEL, remote=streamed)
    identity = open_checkpoint(MODEL, remote=streamed).identity
    newer = copied(tiny.checkpoint("qwen3_moe", dtype="bf16"), tmp_path / "newer")
    change_weights(newer, {NORM: torch.ones(128)})
    hub.publish(MODEL, newer)
    assert tensors(MODEL, remote=streamed) == tensors(newer) != old
    assert open_checkpoint(MODEL, remote=streamed).identity != identity
    assert tensors(MODEL, remote=streamed, revision=old_commit) == old
    assert "main" not in {request.revision for request in hub.requests if request.kind != "revision"}


@EITHER_WAY
def test_the_token_goes_to_the_hub_and_not_to_the_storage(streamed, hub, folder):
    hub.gated.add(MODEL)
    assert tensors(MODEL, remote=streamed) == tensors(folder)
    sent = {(request.kind, request.authorization) for request in hub.requests}
    assert sent == {("blob", None), *((kind, f"Bearer {TOKEN}") for kind in ("revision", "tree", "resolve"))}


@EITHER_WAY
@pytest.mark.parametrize("case", ["gated", "missing", "revision", "down", "offline", "pointer", "empty"])
def test_is_refused(case, streamed, hub, folder, tmp_path, monkeypatch):
    source, options, expected = MODEL, {}, None
    if case == "gated":
        hub.gated.add(MODEL)
        monkeypatch.setenv("HF_TOKEN", "hf_of_someone_else")
        expected = (NetworkError, "is gated", "HF_TOKEN")
    elif case == "missing":
        source, expected = "models/typo", (SourceError, "no folder models/typo", "no repository", "private")
    elif case == "revision":
        options, expected = {"revision": "v9"}, (SourceError, "no revision v9")
    elif case == "down":
        hub.down = True
        expected = (NetworkError, f"no folder {MODEL}", "out of reach", "502")
    elif case == "offline":
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        expected = (NetworkError, "HF_HUB_OFFLINE")
    else:
        (folder / WEIGHTS).write_bytes(b"version https://git-lfs.github.com/spec/v1\n" * (case == "pointer"))
        hub.publish(MODEL, folder)
        expected = (SourceError, WEIGHTS, "git-lfs" if case == "pointer" else "truncated")
    assert_refused(source, tmp_path, *expected, remote=streamed, **options)


def test_a_download_that_cannot_fit_suggests_streaming(hub, folder, tmp_path, monkeypatch):
    usage = shutil.disk_usage(folder)
    full = {tmp_path / "cache": usage._replace(free=1_000_000)}
    monkeypatch.setattr(shutil, "disk_usage", lambda path: full.get(path, usage))
    with pytest.raises(OutputError, match="--remote"):
        gguf_bytes(MODEL)
    assert hub.weight_bytes < size_of(folder) / 100
    # As some FUSE mounts report.
    full[tmp_path / "cache"] = usage._replace(free=0)
    assert tensors(MODEL) == tensors(folder)


def quantized(quantize, settings):
    return lambda parent: quantized_copies(tiny.checkpoint("qwen3_moe"), parent, quantize, settings)[0]


def pickled(parent):
    folder = copied(tiny.checkpoint("qwen3_moe"), parent)
    torch.save(weights_of(folder), folder / "pytorch_model.bin")
    (folder / WEIGHTS).unlink()
    return folder


KINDS = {
    "experts": lambda parent: tiny.checkpoint("qwen3_moe", dtype="bf16"),
    "transposed experts": lambda parent: tiny.checkpoint("dbrx", wide=True, dtype="bf16"),
    "gate and up in one tensor": lambda parent: tiny.checkpoint("granitemoe", dtype="bf16"),
    "interleaved gate and up": lambda parent: tiny.checkpoint("gpt_oss", dtype="bf16"),
    "fp8": quantized(fp8((128, 128), "weight_scale_inv"), {"quant_method": "fp8"}),
    "gptq": quantized(gptq(), {"quant_method": "gptq", "bits": 4, "group_size": 32}),
    "nf4": quantized(bitsandbytes_4bit("nf4"), {"quant_method": "bitsandbytes"}),
    "compressed": quantized(*compressed("pack-quantized", num_bits=4, strategy="group", group_size=32)),
    "bin": pickled,
}


@pytest.mark.parametrize("kind", KINDS)
def test_streaming_fetches_each_byte_about_once_and_stores_none(kind, hub, tmp_path):
    folder = KINDS[kind](tmp_path)
    hub.publish(MODEL, folder)
    assert tensors(MODEL, remote=True, threads=3) == tensors(folder)
    assert hub.weight_bytes <= 1.05 * size_of(folder)
    # These two keep a record beside each tensor, which planning has to fetch.
    records = len(open_checkpoint(folder).tensors) if kind in ("bin", "nf4") else 0
    assert len(hub.requests) < 50 + records
    assert sum(path.lstat().st_size for path in (tmp_path / "cache").rglob("*") if path.is_file()) < 100_000


@EITHER_WAY
def test_planning_fetches_only_headers(streamed, hub, folder):
    assert ggufsmith.plan(MODEL, remote=streamed).files
    headers = (8 + int.from_bytes(path.read_bytes()[:8], "little") for path in folder.glob("*.safetensors"))
    assert hub.weight_bytes <= sum(size + 32 for size in headers)


FAULTS = {
    "server errors": [(500, {}), (503, {}), None],
    "rate limits": [(429, {"Retry-After": "0"}), (429, {}), None],
    "dropped connections": ["hang up", None],
    "bodies cut short": ["cut", "cut", None],
    "shorter ranges": ["shorter range", None],
    "wrong ranges": ["later range", None],
    "ignored ranges": ["ignore range"],
    "refused addresses": [(403, {}), None, None],
}


@pytest.mark.parametrize("fault", FAULTS)
def test_streaming_survives(fault, hub, folder):
    hub.faults.extend(FAULTS[fault] * 200)
    assert tensors(MODEL, remote=True) == tensors(folder)
    assert len(hub.faults) < 200 * len(FAULTS[fault]) - 6


@pytest.mark.parametrize(("uses", "most_redirects", "most_refusals"), [(10**9, 1, 0), (5, 4, 3), (1, 20, 2)])
def test_an_address_is_reused_until_it_expires(uses, most_redirects, most_refusals, hub, folder):
    hub.uses_of_an_address = uses
    name = "model-00001-of-00003.safetensors"
    file, buffer = remote.RemoteFile(MODEL, hub.main[MODEL], name), bytearray(2000)
    for start in range(0, 2000, 100):
        file.read_into(start, memoryview(buffer)[start : start + 100])
    assert buffer == (folder / name).read_bytes()[:2000]
    kinds = [request.kind for request in hub.requests]
    assert kinds.count("resolve") <= most_redirects
    assert kinds.count("blob") <= 20 + most_refusals


@pytest.mark.parametrize("headers", [{"Retry-After": "17"}, {"RateLimit": '"resolvers";r=0;t=17'}])
def test_waits_as_long_as_a_rate_limit_asks(headers, hub, folder):
    class Clock:
        def __init__(self):
            self.waits = []
            self.wait = self.waits.append

        def is_set(self):
            return False

    hub.faults.append((429, headers))
    clock = Clock()
    file = remote.RemoteFile(MODEL, hub.main[MODEL], "model-00001-of-00003.safetensors")
    file.fetch(0, memoryview(bytearray(8)), clock)
    assert clock.waits == [17]


def test_waits_grow_and_end():
    waits = []

    def failing():
        raise client.Interrupted("no route")

    with pytest.raises(NetworkError, match="reading: no route"):
        client.with_retries(failing, "reading", sleep=waits.append)
    assert waits[:7] == sorted(waits[:7])
    assert 180 < sum(waits) < 310


@pytest.mark.parametrize(
    ("habit", "words"),
    [
        ((503, {}), "503"),
        ("hang up", "run again"),
        ("other size", "size"),
        ("ignore range", "leave out --remote"),
    ],
)
def test_a_lasting_fault_after_planning_leaves_the_earlier_output(
    habit, words, hub, folder, tmp_path, monkeypatch
):
    monkeypatch.setattr(remote, "SKIP_ALLOWANCE", 100)
    hub.faults.extend([None] * 6)
    hub.habit = habit
    output = tmp_path / "model.gguf"
    output.write_bytes(b"earlier")
    with pytest.raises(NetworkError, match=words):
        ggufsmith.convert(MODEL, output, "q8_0", remote=True)
    assert output.read_bytes() == b"earlier"
    hub.habit = None
    ggufsmith.convert(MODEL, output, "q8_0", remote=True)
    assert output.read_bytes().endswith(tensors(folder).content)


def test_an_interrupt_does_not_wait_for_the_retries(hub, folder, tmp_path):
    def limit_then_interrupt(progress):
        if hub.habit is None:
            hub.habit, hub.requests = (429, {"Retry-After": "600"}), []
        elif hub.requests:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ggufsmith.convert(
            MODEL, tmp_path / "out" / "model.gguf", "q8_0", remote=True, progress=limit_then_interrupt
        )
    assert not list((tmp_path / "out").iterdir())


def test_a_lost_connection_resumes_without_fetching_again(hub, tmp_path):
    folder, output = tiny.checkpoint("dbrx", wide=True, dtype="bf16"), tmp_path / "model.gguf"
    hub.publish(MODEL, folder)
    hub.faults.extend([None] * 12)
    hub.habit = "hang up"
    with pytest.raises(NetworkError) as raised:
        ggufsmith.convert(MODEL, output, "q8_0", remote=True, max_memory="26MB")
    assert "finished work is kept" in raised.value.__notes__[0]
    hub.habit, hub.weight_bytes = None, 0
    result = ggufsmith.convert(MODEL, output, "q8_0", remote=True)
    assert hub.weight_bytes < size_of(folder) - result.resumed_bytes
    assert output.read_bytes().endswith(tensors(folder).content)


def test_another_process_reads_only_its_own_rows(hub, folder):
    sent = pickle.dumps(open_checkpoint(MODEL, remote=True).tensors)
    assert TOKEN.encode() not in sent
    hub.gated.add(MODEL)
    hub.weight_bytes = 0
    script = (
        "import pickle, sys; from ggufsmith.base.scratch import Scratch;"
        "tensor = pickle.load(sys.stdin.buffer)['model.embed_tokens.weight'];"
        "sys.stdout.buffer.write(tensor.read(10, 20, Scratch()).tobytes())"
    )
    rows = subprocess.run([sys.executable, "-c", script], input=sent, capture_output=True, check=True).stdout
    embedding = weights_of(tiny.checkpoint("qwen3_moe", dtype="bf16"))["model.embed_tokens.weight"]
    assert rows == embedding[10:20].view(torch.uint8).numpy().tobytes()
    assert hub.weight_bytes == len(rows)


@pytest.fixture
def adapter(hub, tmp_path):
    adapter = tmp_path / "adapter"
    adapter.mkdir()
    (adapter / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 2, "lora_alpha": 1}')
    change_json(adapter / "adapter_config.json", base_model_name_or_path=MODEL)
    module = "base_model.model.model.layers.0.self_attn.q_proj"
    factors = {f"{module}.lora_A.weight": torch.ones(2, 128), f"{module}.lora_B.weight": torch.ones(256, 2)}
    set_weights(adapter, factors, "adapter_model.safetensors")
    hub.publish("owner/adapter", adapter)
    return adapter


@EITHER_WAY
def test_an_adapter_file_needs_none_of_its_bases_weights(hub, folder, adapter, streamed, tmp_path):
    fetched = ggufsmith.convert_lora("owner/adapter", tmp_path / "hub.gguf", remote=streamed).path
    assert hub.weight_bytes < min(file.stat().st_size for file in folder.glob("*.safetensors")) / 10
    here = ggufsmith.convert_lora(adapter, tmp_path / "here.gguf", base=folder).path
    assert_same_tensors(fetched, here)


def test_an_adapter_from_the_hub_on_a_streamed_base(folder, adapter):
    assert (
        tensors(MODEL, remote=True, lora="owner/adapter") == tensors(folder, lora=adapter) != tensors(folder)
    )
