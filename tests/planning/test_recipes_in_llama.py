"""Each recipe on real architectures, straight from the checkpoint, against the real llama.cpp."""

import gguf
import numpy as np
import pytest

import ggufsmith
from ggufsmith.model.importance import load_importance
from ggufsmith.planning.tensor_types import OUTTYPES
from support import llama, tiny
from support.opening import noting
from support.stacks import file_types, gguf_model, peer_types, write_importance

CODEBOOK_RECIPES = [name for name in OUTTYPES if name.startswith(("iq1", "iq2", "iq3"))]
RECIPES = [
    name for name in OUTTYPES if name not in ("f32", "q8align", "tq1_0", "tq2_0", "q2_0", *CODEBOOK_RECIPES)
]
SHORT_TEXT = "The router sends each token over"


@pytest.mark.parametrize("family", ["dbrx", "qwen3_moe", "minimax_m2"])
def test_each_recipe_has_the_peers_types_and_runs(family, tmp_path):
    folder = tiny.checkpoint(family, wide=True)
    exact = ggufsmith.convert(folder, tmp_path / "exact.gguf", "f32").path
    _, reference = llama.logits(exact, SHORT_TEXT)
    result = ggufsmith.convert(folder, tmp_path / "{ftype}.gguf", RECIPES)
    for file in result.files:
        assert file_types(file.path) == peer_types(exact, file.outtype), file.outtype
        _, logits = llama.logits(file.path, SHORT_TEXT)
        # Unrelated logits would give 2.
        bound = 0.8 if file.bits_per_weight < 4 else 0.2
        assert np.median(llama.logit_errors(logits, reference)) < bound, file.outtype
        file.path.unlink()


@pytest.mark.parametrize("family", ["dbrx", "qwen3_moe", "minimax_m2"])
def test_each_codebook_recipe_has_the_peers_types_and_runs(family, tmp_path):
    folder = tiny.checkpoint(family, wide=True)
    exact = ggufsmith.convert(folder, tmp_path / "exact.gguf", "f32").path
    imatrix = write_importance(tmp_path / "imatrix.gguf", exact)
    sources = {tensor.name: tensor.data for tensor in gguf.GGUFReader(exact).tensors}
    result = ggufsmith.convert(folder, tmp_path / "{ftype}.gguf", CODEBOOK_RECIPES, imatrix=imatrix)
    assert len(result.files) == 10 and any("no data for" in note for note in result.notes)
    for file in result.files:
        assert file_types(file.path) == peer_types(exact, file.outtype, "--imatrix", imatrix), file.outtype
        # At so few bits a random model's logits say little, so each matrix answers for itself.
        for tensor in gguf.GGUFReader(file.path).tensors:
            source = sources[tensor.name]
            error = np.square(gguf.dequantize(tensor.data, tensor.tensor_type) - source).sum(axis=-1)
            # Zeros would give 1, and another row's weights 2.
            assert (error <= 0.5 * np.square(source).sum(axis=-1)).all(), (file.outtype, tensor.name)
        _, logits = llama.logits(file.path, SHORT_TEXT)
        assert np.isfinite(logits).all() and logits.std() > 0, file.outtype
        file.path.unlink()


def test_both_forms_from_llama_imatrix_agree(tmp_path):
    path = ggufsmith.convert(tiny.checkpoint("qwen3_moe"), tmp_path / "model.gguf", "f32").path
    (tmp_path / "text.txt").write_text(" the" * 64)
    loaded = []
    for form in ("gguf", "dat"):
        output = tmp_path / f"imatrix.{form}"
        arguments = ("-m", path, "-f", tmp_path / "text.txt", "-o", output, "--output-format", form)
        done = llama.run("llama-imatrix", *arguments, "-c", 16, "-b", 16, "--chunks", 1, "-t", 1, "--no-ppl")
        assert done.returncode == 0, done.stderr
        notes = []
        loaded.append(load_importance(output, gguf_model(path), noting(notes)))
        # One repeated token does not reach every expert.
        assert len(notes) == 1 and "no data for" in notes[0]
    modern, legacy = loaded
    assert modern.entries.keys() == legacy.entries.keys() >= {"blk.0.ffn_down_exps.weight"}
    for name in modern.entries:
        np.testing.assert_allclose(legacy.weights(name), modern.weights(name), rtol=1e-5)
    assert legacy.metadata["quantize.imatrix.dataset"] == "text.txt"
