"""The bytes that a conversion writes, read back by gguf and by llama.cpp."""

import collections
import functools
import os
import pickle
import shutil
import tracemalloc

import gguf
import numpy as np
import pytest

import ggufsmith
from ggufsmith.base import system
from ggufsmith.quant import codec
from ggufsmith.source import tiles
from ggufsmith.writing import work_units
from support import llama, tiny


def tensors_of(*paths):
    return {tensor.name: tensor for path in paths for tensor in gguf.GGUFReader(path).tensors}


def converted(source, path, outtype, **options):
    return ggufsmith.convert(source, path, outtype, **options).path.read_bytes()


@pytest.mark.parametrize("family", ["dbrx", "granitemoe"])
@pytest.mark.parametrize("outtype", ["f16", "bf16", "q8_0", "q4_0", "tq1_0", "tq2_0"])
def test_each_tensor_is_ggufs_packing_of_the_f32_tensor(family, outtype, tmp_path):
    source = tiny.checkpoint(family, wide=True)
    floats = tensors_of(ggufsmith.convert(source, tmp_path / "f32.gguf", "f32").path)
    packed = tensors_of(ggufsmith.convert(source, tmp_path / "packed.gguf", outtype).path)
    assert packed["blk.0.ffn_down_exps.weight"].tensor_type.name.lower() == outtype
    for name, tensor in packed.items():
        if tensor.tensor_type.name != "Q6_K":
            expected = gguf.quants.quantize(floats[name].data, tensor.tensor_type)
            assert tensor.data.tobytes() == expected.tobytes(), name


@pytest.mark.parametrize("outtype", ["f32", "q4_0", "q8align", "q4_k_m"])
def test_bytes_depend_on_neither_threads_nor_tiles_nor_system_calls(outtype, tmp_path, monkeypatch):
    source = tiny.checkpoint("dbrx", wide=True, ffn_config={"ffn_hidden_size": 1024, "moe_num_experts": 4})
    expected = converted(source, tmp_path / "one.gguf", outtype, threads=1)
    assert converted(source, tmp_path / "many.gguf", outtype, threads=7) == expected
    assert converted(source, tmp_path / "small.gguf", outtype, max_memory="30MB") == expected
    # Transposed experts now come in several panels of several bands.
    monkeypatch.setattr(tiles, "TILE_ELEMENTS", 30_000)
    monkeypatch.setattr(work_units, "_PANEL_BYTES", 150_000)
    assert converted(source, tmp_path / "cut.gguf", outtype, threads=3) == expected
    monkeypatch.setattr(system, "_POSITIONED_IO", False)
    monkeypatch.setattr(system, "_linux_call", lambda *signature: None)
    assert converted(source, tmp_path / "portable.gguf", outtype, threads=3) == expected


@pytest.mark.parametrize("options", [{}, {"split_max_tensors": 5}, {"vocab_only": True}, {"tp": 2, "ep": 2}])
def test_the_plan_is_what_gets_written(options, tmp_path):
    arguments = (tiny.checkpoint("qwen3_moe"), tmp_path / "new" / "model.gguf", "q4_0")
    plan = pickle.loads(pickle.dumps(ggufsmith.plan(*arguments, **options)))
    assert not list(tmp_path.iterdir())
    assert ggufsmith.convert(*arguments, **options).files == plan.files
    assert sorted((tmp_path / "new").iterdir()) == sorted(file.path for file in plan.files)
    for file in plan.files:
        assert file.path.stat().st_size == file.size
        found = [(t.name, t.tensor_type.name.lower(), t.n_bytes) for t in tensors_of(file.path).values()]
        assert found == [(tensor.name, tensor.type, tensor.size) for tensor in file.tensors]


@pytest.mark.parametrize(("dtype", "expected"), [("bf16", "bf16"), ("f16", "f16")])
def test_auto_keeps_the_sources_floats(dtype, expected):
    assert ggufsmith.plan(tiny.checkpoint("llama", dtype=dtype)).files[0].outtype == expected


def test_several_outputs_equal_single_ones_and_share_their_packing(tmp_path, monkeypatch):
    source, outtypes = tiny.checkpoint("qwen3_moe", wide=True), ["q4_k_m", "q5_k_m", "q8_0"]
    singles = [ggufsmith.convert(source, tmp_path / f"{name}.gguf", name) for name in outtypes]
    packed, pack_into = [], codec.pack_into
    monkeypatch.setattr(
        codec, "pack_into", lambda src, *rest: (packed.append(src.size), pack_into(src, *rest))
    )
    result = ggufsmith.convert(source, tmp_path / "all.gguf", "Q4_K_M, q5_k_m,q8_0")
    assert [file.path.name for file in result.files] == [f"all-{name}.gguf" for name in outtypes]
    assert [file.path.read_bytes() for file in result.files] == [one.path.read_bytes() for one in singles]
    distinct = {(tensor.name, tensor.type): tensor.parameters for tensor in result.tensors}
    assert sum(packed) == sum(distinct.values()) < 3 * result.parameters


@pytest.mark.parametrize(
    "options",
    [
        {"split_max_tensors": 7},
        {"split_max_size": "1M"},
        {"split_max_size": "2M", "no_tensor_first_split": True},
    ],
)
def test_splits_load_in_llama_cpp_and_merge(options, tmp_path):
    source = tiny.checkpoint("minimax_m2")
    whole = ggufsmith.convert(source, tmp_path / "whole.gguf", "f16").path
    split = ggufsmith.convert(source, tmp_path / "split.gguf", "f16", **options)
    count = len(split.files)
    assert count > 2 and split.files[1].path.name == f"split-00002-of-{count:05d}.gguf"
    assert bool(split.files[0].tensors) != options.get("no_tensor_first_split", False)
    assert np.array_equal(llama.logits(split.path)[1], llama.logits(whole)[1])

    merging = llama.run("llama-gguf-split", "--merge", split.path, tmp_path / "merged.gguf")
    assert merging.returncode == 0, merging.stderr
    merged = tensors_of(tmp_path / "merged.gguf")
    assert {name: tensor.data.tobytes() for name, tensor in merged.items()} == {
        name: tensor.data.tobytes() for name, tensor in tensors_of(whole).items()
    }


@pytest.mark.parametrize("name", ["m.gguf", "m", "m-{ftype}.gguf", "m-{0}.gguf"])
def test_several_outputs_have_the_type_in_their_names_once(name, tmp_path):
    plan = ggufsmith.plan(tiny.checkpoint("llama"), tmp_path / name, "f16,q8_0")
    assert [file.path.name for file in plan.files] == ["m-f16.gguf", "m-q8_0.gguf"]


def test_max_memory_bounds_the_buffers_and_releases_the_cache(tmp_path, monkeypatch):
    source = tiny.checkpoint("dbrx", wide=True, ffn_config={"ffn_hidden_size": 1024, "moe_num_experts": 4})
    released = collections.Counter()

    def release(descriptor, offset, length):
        released[os.fstat(descriptor).st_ino] += length

    monkeypatch.setattr(system, "release_cache", release)
    tracemalloc.start()
    result = ggufsmith.convert(source, tmp_path / "model.gguf", "f32,f16", max_memory="26MB", threads=64)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 26e6 < result.size
    for path in (source / "model.safetensors", *(file.path for file in result.files)):
        assert released[path.stat().st_ino] > 0.99 * path.stat().st_size


def test_splits_keep_a_name_with_a_dot_in_it(tmp_path):
    plan = ggufsmith.plan(tiny.checkpoint("llama"), tmp_path / "llama-3.1", split_max_tensors=8)
    assert plan.path.name == "llama-3.1-00001-of-00003.gguf"


@pytest.mark.parametrize("outtype", ["f32", "f16"])
def test_big_endian_files_hold_the_same_values(outtype, tmp_path):
    source = tiny.checkpoint("dbrx")
    little = tensors_of(ggufsmith.convert(source, tmp_path / "little.gguf", outtype).path)
    big = gguf.GGUFReader(ggufsmith.convert(source, tmp_path / "big.gguf", outtype, bigendian=True).path)
    assert big.endianess == gguf.GGUFEndian.BIG
    assert len(big.tensors) == len(little)
    assert all(np.array_equal(tensor.data, little[tensor.name].data) for tensor in big.tensors)


def test_a_vocabulary_alone_needs_no_weights_and_tokenizes(tmp_path):
    source = shutil.copytree(tiny.checkpoint("llama"), tmp_path / "source")
    (source / "model.safetensors").unlink()
    path = ggufsmith.convert(source, tmp_path / "vocab.gguf", vocab_only=True).path
    assert llama.tokenize(path, llama.TEXT) == tiny.tokenizer().encode(llama.TEXT, add_special_tokens=False)


def test_progress_counts_up_to_the_files_size(tmp_path):
    seen = []
    result = ggufsmith.convert(
        tiny.checkpoint("llama"), tmp_path / "model.gguf", "q8_0", progress=seen.append
    )
    done = [step.done for step in seen if step.stage == "writing"]
    assert done == sorted(done) and done[0] == 0 and done[-1] == seen[-1].total == result.size


def test_a_ranks_importance_is_its_own_share_of_the_columns(tmp_path):
    from ggufsmith.gguf_io.imatrix_files import write_imatrix

    source, random = tiny.checkpoint("qwen3_moe", wide=True), np.random.default_rng(0)
    name = "blk.1.ffn_down_exps.weight"
    write_imatrix(
        tmp_path / "imatrix.gguf",
        {name: (random.lognormal(0, 2, (12, 512)).astype(np.float32), np.ones(12, np.float32))},
        datasets=["random"],
        chunks=1,
        chunk_size=1,
    )
    weighted = functools.partial(ggufsmith.convert, source, outtype="q4_0", pure=True)
    plain = tensors_of(weighted(tmp_path / "plain.gguf").path)[name].data
    whole = tensors_of(weighted(tmp_path / "whole.gguf", imatrix=tmp_path / "imatrix.gguf").path)[name].data
    ranks = weighted(tmp_path / "rank.gguf", imatrix=tmp_path / "imatrix.gguf", tp=2)
    assert not np.array_equal(whole, plain)
    assert np.array_equal(np.concatenate([tensors_of(f.path)[name].data for f in ranks.files], -1), whole)
