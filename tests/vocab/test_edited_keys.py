"""An edit cannot leave a vocabulary that llama.cpp fails on, or splits wrongly without a word."""

import pytest

import ggufsmith
from support.vocabularies import TEXT, Converted, bpe

PRE = "tokenizer.ggml.pre"


@pytest.fixture
def converted(tmp_path):
    return Converted(tmp_path, {"tokenizer.json": bpe()})


def test_a_name_that_llama_cpp_takes_for_phi3_still_loads(converted):
    assert "Phi-3" in ggufsmith.edit(converted.path, set={"general.name": "my-phi3"}).notes[0]
    assert converted.ids() == bpe().encode(TEXT).ids


def test_an_unknown_pre_tokenizer_is_refused(converted):
    with pytest.raises(ggufsmith.UsageError, match="llama-bpe"):
        ggufsmith.edit(converted.path, set={PRE: "lama-bpe"})
    assert converted.ids() == bpe().encode(TEXT).ids


@pytest.mark.parametrize("change", [{"set": {PRE: "qwen2"}}, {"remove": [PRE]}], ids=["set", "remove"])
def test_another_pre_tokenizer_gets_a_warning(change, converted):
    assert "wrong ids" in ggufsmith.edit(converted.path, **change).notes[0]
    assert converted.ids() != bpe().encode(TEXT).ids
