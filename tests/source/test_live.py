"""Models and state dicts in memory give the tensors and the vocabulary of their saved folder."""

import pytest
import torch

import ggufsmith
from ggufsmith.errors import SourceError, UsageError
from ggufsmith.gguf_io.header import read_header
from support import tiny
from support.converted import converted
from support.folders import assert_refused, gguf_bytes, values_of


def strided(state):
    return {key: value.mT.contiguous().mT if value.ndim > 1 else value for key, value in state.items()}


def with_config(state):
    return lambda model: (state(model), {"config": model.config})


FORMS = {
    "model": lambda model: (model, {}),
    "data parallel": lambda model: (torch.nn.DataParallel(model), {}),
    "state dict": with_config(lambda model: model.state_dict()),
    "parameters": with_config(lambda model: model.state_dict(keep_vars=True)),
    "strided": with_config(lambda model: strided(model.state_dict())),
    "numpy": with_config(lambda model: {key: value.numpy() for key, value in model.state_dict().items()}),
    "config as a dict": lambda model: (model.state_dict(), {"config": model.config.to_dict()}),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_folders_tensors(form):
    source, options = FORMS[form](tiny.model("qwen3_moe"))
    ours = gguf_bytes(source, only_tensors=True, tokenizer=tiny.tokenizer(), **options)
    assert ours == gguf_bytes(tiny.checkpoint("qwen3_moe"), only_tensors=True)


@pytest.mark.parametrize("family", ["dbrx", "minimax_m2", "granitemoe", "llama"])
def test_a_loaded_bf16_model_gives_the_folders_file(family):
    folder = tiny.checkpoint(family, dtype="bf16")
    model = tiny.load(folder).bfloat16()
    assert gguf_bytes(model, "auto", tokenizer=tiny.tokenizer()) == gguf_bytes(folder, "auto")


@pytest.mark.parametrize("tokenizer", ["object", "folder", "file"])
def test_each_form_of_tokenizer(tokenizer, tmp_path):
    clean, folder = converted("llama")
    given = {"object": tiny.tokenizer(), "folder": folder, "file": folder / "tokenizer.json"}[tokenizer]
    ggufsmith.convert(tiny.model("llama").state_dict(), tmp_path / "out.gguf", config=folder, tokenizer=given)
    ours, theirs = (
        {key: str(value) for key, value in read_header(path).metadata.items() if key.startswith("tokenizer.")}
        for path in (tmp_path / "out.gguf", clean)
    )
    assert ours == theirs


def test_bands_of_rows_cross_from_one_expert_to_the_next():
    model = tiny.model("qwen3_moe")
    state = strided(model.state_dict())
    ours = values_of(state, config=model.config, tokenizer=tiny.tokenizer())
    assert all(torch.equal(torch.from_numpy(ours[key]), value) for key, value in state.items())


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        (lambda model: (model.state_dict(), {}), UsageError, "config="),
        (lambda model: (model, {"tokenizer": None}), UsageError, "tokenizer="),
        (lambda model: (model, {"tokenizer": 5}), UsageError, "tokenizer must be"),
        (lambda model: (model, {"remote": True}), UsageError, "hub id"),
        (lambda model: ({"model": model.state_dict()}, {"config": model.config}), UsageError, "not a tensor"),
        (lambda model: (model.to("meta"), {}), SourceError, "meta device"),
        (lambda model: (5, {}), UsageError, "not int"),
    ],
)
def test_is_refused(change, error, words, tmp_path):
    source, options = change(tiny.model("llama"))
    assert_refused(source, tmp_path, error, words, **{"tokenizer": tiny.tokenizer(), **options})
