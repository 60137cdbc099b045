"""A real two-node cluster on this host's loopback interface."""

import functools
import os
import shutil
import signal
import socket
from dataclasses import replace
from unittest import mock

import numpy as np
import psutil
import pytest
import ray
from ray.cluster_utils import Cluster

import ggufsmith
from ggufsmith.commands.pipeline import Options, choose_outputs, write_outputs
from ggufsmith.source.stored import Stored
from ggufsmith.writing import cluster
from support import llama, tiny
from support.opening import load_model

SPLIT = {"outtype": "q4_0,q8align", "split_max_size": "4M"}


@pytest.fixture(scope="module")
def address():
    with cluster.sealed():
        nodes = Cluster()
        for _ in range(2):
            nodes.add_node(num_cpus=1, object_store_memory=100_000_000, include_dashboard=False)
        ray.init(nodes.address)
    yield nodes.address
    ray.shutdown()
    nodes.shutdown()


def contents(result):
    return {file.path.name: file.path.read_bytes() for file in result.files}


def test_an_embedded_cluster_listens_on_loopback_only(tmp_path):
    source, listening = tiny.checkpoint("llama"), set()

    def look(progress):
        for process in psutil.Process().children(recursive=True):
            try:
                sockets = process.net_connections()
            except psutil.NoSuchProcess:
                continue
            listening.update(
                s.laddr.ip for s in sockets if s.status == "LISTEN" and s.type == socket.SOCK_STREAM
            )

    assert not ray.is_initialized()
    on_ray = ggufsmith.convert(source, tmp_path / "ray" / "model.gguf", "q8_0", ray="local", progress=look)
    assert listening and listening <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert contents(on_ray) == contents(ggufsmith.convert(source, tmp_path / "model.gguf", "q8_0"))
    assert not ray.is_initialized()


def test_files_equal_the_threaded_runs_though_a_worker_is_killed(address, tmp_path):
    # Defined here so that it reaches the workers by value.
    class Watched(Stored):
        """Notes which node reads it. The first worker to get half-way through the fatal one dies."""

        def __init__(self, inner, fatal):
            self.inner, self.fatal, self.shape, self.dtype = inner, fatal, inner.shape, inner.dtype

        def read(self, start, stop, scratch):
            if ray.get_runtime_context().worker.mode == ray.WORKER_MODE:
                (tmp_path / f"node-{ray.get_runtime_context().get_node_id()}").touch()
                if self.fatal and start >= self.shape[0] // 2 and not (tmp_path / "killed").exists():
                    (tmp_path / "killed").touch()
                    os.kill(os.getpid(), signal.SIGKILL)
            return self.inner.read(start, stop, scratch)

    source = tiny.checkpoint("dbrx", wide=True)
    expected = contents(ggufsmith.convert(source, tmp_path / "threads" / "model.gguf", **SPLIT))
    assert (
        contents(ggufsmith.convert(source, tmp_path / "ray" / "model.gguf", **SPLIT, ray=address)) == expected
    )

    model = load_model(source)
    stored = {
        name: Watched(tensor, name.endswith("1.ffn.experts.mlp.w1")) for name, tensor in model.stored.items()
    }
    options = Options(split_max_size=SPLIT["split_max_size"], ray=address)
    model, ctx = replace(model, stored=stored), options.start()
    outputs = choose_outputs(model, tmp_path / "again" / "model.gguf", SPLIT["outtype"], options, ctx)
    result = write_outputs(outputs, None, options, ctx, started=0)
    assert contents(result) == expected
    assert (tmp_path / "killed").exists() and len(list(tmp_path.glob("node-*"))) == 2


def test_a_workers_error_arrives_as_ours(address, tmp_path):
    source = shutil.copytree(tiny.checkpoint("llama"), tmp_path / "source")
    weights = (source / "model.safetensors").read_bytes()
    (source / "model.safetensors").write_bytes(weights[:-4] + b"\xff" * 4)
    with pytest.raises(ggufsmith.WeightError, match="NaN"):
        ggufsmith.convert(source, tmp_path / "out" / "model.gguf", ray=address, split_max_tensors=5)
    assert not list((tmp_path / "out").iterdir())


def test_a_live_model_is_refused(address, tmp_path):
    with pytest.raises(ggufsmith.UsageError, match="Save it first"):
        ggufsmith.convert(
            tiny.model("llama"), tmp_path / "model.gguf", tokenizer=tiny.tokenizer(), ray=address
        )


def test_solves_on_the_cluster_give_the_same_file(address, tmp_path):
    (tmp_path / "text.txt").write_text(llama.TEXT * 20)
    calibrated = functools.partial(
        ggufsmith.convert, tiny.checkpoint("qwen3_moe"), outtype="q4_0", calibration=tmp_path / "text.txt"
    )
    on_ray = calibrated(tmp_path / "ray" / "model.gguf", ray=address)
    assert contents(on_ray) == contents(calibrated(tmp_path / "model.gguf"))


def test_jobs_share_one_copy_of_a_large_array(address):
    factor = np.arange(1 << 18, dtype=np.float32)
    jobs = [{"factor": factor, "row": row} for row in range(6)]
    with (
        cluster.connected(address, 1, None) as workers,
        mock.patch.object(ray, "put", wraps=ray.put) as put,
    ):
        assert list(workers.map(lambda job: job["factor"][job["row"]], jobs)) == list(range(6))
    assert [call.args[0] is factor for call in put.call_args_list] == [True]
