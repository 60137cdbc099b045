"""A file that build 9222 cannot load comes with a warning, from whichever command wrote it."""

from dataclasses import replace

import pytest

import ggufsmith
from ggufsmith.archs import registry
from ggufsmith.quant.formats import FORMATS
from support import llama, tiny


def needs(function, *arguments, **options):
    notes = []
    function(*arguments, on_note=notes.append, **options)
    return [note for note in notes if "newer than build 9222" in note]


@pytest.mark.parametrize("experts", [512, 513])
def test_the_warning_of_too_many_experts_comes_just_when_llama_cpp_fails(experts, tmp_path):
    sizes = {"num_hidden_layers": 1, "hidden_size": 32, "moe_intermediate_size": 32}
    source = tiny.checkpoint("qwen3_moe", layout="fused", num_experts=experts, **sizes)
    converting = needs(ggufsmith.convert, source, tmp_path / "a.gguf", "f32")
    quantizing = needs(ggufsmith.quantize_file, tmp_path / "a.gguf", tmp_path / "b.gguf", "q8_0")
    flags = ("-p", "two", "-n", 1, "-t", 1, "-c", 64, "-no-cnv")
    fails = llama.run("llama-completion", "-m", tmp_path / "a.gguf", *flags).returncode != 0
    assert converting == quantizing
    assert ["512 experts" in note for note in converting] == [True] * fails
    assert fails == (experts > 512)


def test_a_declaration_and_a_block_type_state_their_need(tmp_path, monkeypatch):
    source = tiny.checkpoint("qwen3")
    newer = tuple(replace(known, newer_build=True) for known in registry.built_in())
    monkeypatch.setattr(registry, "built_in", lambda: newer)
    monkeypatch.setitem(FORMATS, "q8_0", replace(FORMATS["q8_0"], newer_build=True))
    first, second = needs(ggufsmith.convert, source, tmp_path / "a.gguf", "q8_0")
    assert "architecture qwen3" in first
    assert "type q8_0" in second
