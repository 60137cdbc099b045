"""Importance matrices: llama-imatrix's files, our own, and damaged ones."""

import pickle
import struct

import gguf
import numpy as np
import pytest

from ggufsmith.errors import SourceError, UsageError
from ggufsmith.gguf_io.imatrix_files import write_imatrix
from ggufsmith.model.importance import load_importance
from support import llama
from support.opening import noting
from support.stacks import gguf_model, write_stack

UP, DOWN, QUERY = (f"blk.0.{part}.weight" for part in ("ffn_up_exps", "ffn_down_exps", "attn_q"))


@pytest.fixture
def model(tmp_path):
    return gguf_model(write_stack(tmp_path / "in.gguf", experts=4, width=64, tied=True))


@pytest.fixture
def entries(model):
    random = np.random.default_rng(0)
    found = {}
    for name, view in model.tensors.items():
        if name.startswith("blk.") and len(view.shape) > 1:
            matrices = 4 if "_exps" in name else 1
            found[name] = random.uniform(1, 9, (matrices, view.shape[-1])), random.integers(2, 99, matrices)
    return found


def written(tmp_path, entries):
    path = tmp_path / "imatrix.gguf"
    write_imatrix(path, entries, datasets=["/home/me/wiki.txt"], chunks=7, chunk_size=512)
    return path


def legacy_bytes(means, calls=3):
    data = struct.pack("<i", len(means))
    for name, values in means.items():
        data += struct.pack(f"<i{len(name)}sii", len(name), name.encode(), calls, values.size)
        data += (values * calls).astype("<f4").tobytes()
    return data


def test_each_expert_is_divided_by_its_own_count(model, entries, tmp_path):
    notes = []
    importance = load_importance(written(tmp_path, entries), model, noting(notes))
    sums, counts = entries[UP]
    for copy in (importance, pickle.loads(pickle.dumps(importance))):
        np.testing.assert_allclose(copy.weights(UP), sums / counts[:, None], rtol=1e-6)
    assert importance.weights("token_embd.weight") is None
    assert notes == []
    assert importance.metadata == {
        "quantize.imatrix.file": "imatrix.gguf",
        "quantize.imatrix.dataset": "wiki.txt",
        "quantize.imatrix.entries_count": 20,
        "quantize.imatrix.chunks_count": 7,
    }


def test_gguf_and_llama_quantize_read_what_we_write(model, entries, tmp_path):
    path = written(tmp_path, entries)
    tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(path).tensors}
    np.testing.assert_array_equal(tensors[f"{UP}.in_sum2"], entries[UP][0].astype(np.float32))
    np.testing.assert_array_equal(tensors[f"{UP}.counts"], entries[UP][1][:, None])
    files = map(str, (path, tmp_path / "in.gguf", tmp_path / "out.gguf"))
    log = llama.run("llama-quantize", "--imatrix", *files, "q2_k", "1").stderr
    assert "did not find weights for token_embd" in log
    assert "did not find weights for blk" not in log


@pytest.mark.parametrize("form", ["gguf", "legacy"])
def test_an_expert_without_data_gets_a_default(model, entries, tmp_path, form):
    means = {name: sums / counts[:, None] for name, (sums, counts) in entries.items()}
    for name in (UP, DOWN):
        entries[name][0][2] = entries[name][1][2] = 0
        means[name][2] = 1
    path = written(tmp_path, entries)
    if form == "legacy":
        path.write_bytes(legacy_bytes(means))
    notes = []
    importance = load_importance(path, model, noting(notes))
    np.testing.assert_allclose(importance.weights(UP)[2], means[UP][[0, 1, 3]].mean(axis=0), rtol=1e-5)
    np.testing.assert_allclose(importance.weights(DOWN), means[DOWN], rtol=1e-5)
    assert len(notes) == 1
    assert "2 expert matrices" in notes[0] and "expert 2" in notes[0]


def test_entries_serve_other_names_for_the_same_input(model, entries, tmp_path):
    entries["output.weight"] = entries[QUERY]
    entries["blk.0.ffn_gate_up_exps.weight"] = entries.pop(UP)
    del entries["blk.0.ffn_gate_exps.weight"], entries["blk.1.attn_output.weight"]
    notes = []
    importance = load_importance(written(tmp_path, entries), model, noting(notes))
    np.testing.assert_array_equal(importance.weights("token_embd.weight"), importance.weights(QUERY))
    assert importance.weights(UP).shape == (4, 256)
    assert len(notes) == 1 and "blk.1.attn_output.weight" in notes[0]


def test_include_and_exclude(model, entries, tmp_path):
    path = written(tmp_path, entries)
    only, without = (
        load_importance(path, model, noting([]), **{key: ["attn"]}) for key in ("include", "exclude")
    )
    assert only.weights(UP) is None and only.weights(QUERY) is not None
    assert without.weights(UP) is not None and without.weights(QUERY) is None
    with pytest.raises(UsageError, match="mlp"):
        load_importance(path, model, noting([]), exclude=["mlp"])


@pytest.mark.parametrize("value", [np.nan, np.inf, -1.0])
@pytest.mark.parametrize("plane", [0, 1])
def test_bad_numbers_are_refused(model, entries, tmp_path, value, plane):
    entries[UP] = tuple(array.astype(float) for array in entries[UP])
    entries[UP][plane].flat[3] = value
    with pytest.raises(SourceError, match=f"{UP} has non-finite or negative"):
        load_importance(written(tmp_path, entries), model, noting([]))


@pytest.mark.parametrize(
    "other",
    [
        {"width": 96},
        {"experts": 2},
        {"experts": 0},
        {"layers": 1},
        {"layers": 3},
        {"experts": 2, "width": 128},
    ],
)
def test_another_models_matrix_is_refused(entries, tmp_path, other):
    model = gguf_model(write_stack(tmp_path / "other.gguf", **{"experts": 4, "width": 64, **other}))
    with pytest.raises(SourceError, match="another model"):
        load_importance(written(tmp_path, entries), model, noting([]))


def test_other_files_are_refused(model, entries, tmp_path):
    legacy = legacy_bytes({name: sums for name, (sums, _) in entries.items()})
    whole = written(tmp_path, entries).read_bytes()
    for content in (b"", b"some text\n" * 9, legacy[:-5], legacy[:9], whole[:-99], whole[:50]):
        (tmp_path / "bad").write_bytes(content)
        with pytest.raises(SourceError, match="bad"):
            load_importance(tmp_path / "bad", model, noting([]))
    with pytest.raises(SourceError, match="no importance matrix"):
        load_importance(tmp_path / "in.gguf", model, noting([]))
    with pytest.raises(SourceError, match="cannot read"):
        load_importance(tmp_path / "absent", model, noting([]))
