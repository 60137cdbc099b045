"""The promise about files: what a release wrote opens, whole. make_release_files.py wrote releases/."""

import json
import tomllib
from pathlib import Path

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

import ggufsmith

RELEASES = sorted(Path(__file__).with_name("releases").iterdir())
RANKS = {f"rank-tp{tp}of2-ep{ep}of2.gguf": ggufsmith.Rank(2, 2, tp, ep) for tp in range(2) for ep in range(2)}


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture
def source(release, tmp_path):
    """The checkpoint as an f32 file."""
    return ggufsmith.convert(release / "tiny-moe", tmp_path / "f32.gguf", "f32").path


def tensors_of(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def distance(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("name", ["q8align.gguf", "calibrated.gguf", "fitted.gguf", *RANKS])
def test_each_model_opens_and_verifies(name, release):
    assert ggufsmith.inspect(release / name).architecture == "qwen3moe"
    verification = ggufsmith.verify(release / name, release / "tiny-moe")
    assert verification.ok, verification.problems
    assert verification.tensors


# Three products with 8-bit weights and activations lose about 1.5%, and with 4-bit weights about 15%.
@pytest.mark.parametrize(
    ("names", "bound"), [(["q8align.gguf"], 0.03), (list(RANKS), 0.03), (["calibrated.gguf"], 0.25)]
)
def test_the_engine_computes_the_sources_experts(names, bound, release, source):
    stored = tensors_of(source)
    gate, up, down = (stored[f"blk.0.ffn_{part}_exps.weight"].data for part in ("gate", "up", "down"))
    hidden = np.random.default_rng(0).standard_normal((8, 64), np.float32)
    ids = np.arange(16).reshape(8, 2) % 4
    gated, raised = (np.einsum("tefh,th->tef", matrix[ids], hidden) for matrix in (gate, up))
    expected = np.einsum("tehf,tef->th", down[ids], gated / (1 + np.exp(-gated)) * raised)

    total = 0
    for name in names:
        with ggufsmith.load_engine(release / name, threads=1) as engine:
            assert engine.rank == RANKS.get(name, ggufsmith.Rank())
            total += engine.forward(0, hidden, expert_ids=ids, expert_weights=np.ones((8, 2), np.float32))
    assert distance(total, expected) < bound


# Rounding normal weights loses about 0.6% at 8 bits and 9% at 4, and calibration moves them further.
@pytest.mark.parametrize(("name", "bound"), [("q8align.gguf", 0.01), ("calibrated.gguf", 0.2)])
def test_a_checkpoint_is_restored(name, bound, release, source, tmp_path):
    folders = [
        ggufsmith.restore(file, tmp_path / file.stem, dtype="f32").folder for file in (release / name, source)
    ]
    found, expected = (load_file(folder / "model.safetensors") for folder in folders)
    assert found.keys() == expected.keys()
    assert max(distance(found[key], expected[key]) for key in expected) < bound
    tokenizers = [(folder / "tokenizer.json").read_bytes() for folder in (folders[0], release / "tiny-moe")]
    assert len({str(json.loads(text)["model"]["vocab"]) for text in tokenizers}) == 1


def test_the_recipe_and_the_importance_matrix_give_the_same_weights_again(release, source, tmp_path):
    recipe, imatrix = release / "fitted.recipe.toml", release / "imatrix.gguf"

    def weights(path):
        return {name: tensor.data.tobytes() for name, tensor in tensors_of(path).items()}

    def requantized(name, **options):
        return ggufsmith.quantize_file(source, tmp_path / name, "Q4_K_M", recipe=recipe, **options)

    converted = ggufsmith.convert(release / "tiny-moe", tmp_path / "a.gguf", recipe=recipe, imatrix=imatrix)
    types = tomllib.loads(recipe.read_text(encoding="utf-8"))["tensors"]
    for result in (converted, requantized("b.gguf", imatrix=imatrix)):
        assert {tensor.name: tensor.type for tensor in result.tensors} == types
        assert weights(result.path) == weights(release / "fitted.gguf")
    assert weights(requantized("plain.gguf").path) != weights(release / "fitted.gguf")
