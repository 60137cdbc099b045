"""The model card, the overrides and the default file name, with the gguf package as the reference."""

import json
from pathlib import Path

import gguf
import numpy as np
import pytest

import ggufsmith
from ggufsmith.base.context import Context
from ggufsmith.errors import SourceError, UsageError
from ggufsmith.model.card import general_metadata
from ggufsmith.planning.file_names import output_path
from ggufsmith.source.files import FolderFiles
from support.vocabularies import Converted, bpe, write

COUNTS = (1_300_000_000, 100_000_000, 37_500_000, 32)

CARDS = {
    "none": None,
    "no front matter": "# A model\n---\nlicense: mit\n---\n",
    "usual": """---
license: other
license_name: own
license_link: https://example.org/licence
base_model:
- Qwen/Qwen3-30B-A3B-Base-v2
- https://huggingface.co/meta-llama/Llama-3.2-1B
- https://example.org/model
- {name: Own, author: Somebody}
datasets: allenai/c4
pipeline_tag: text-generation
tags: [moe, chat]
language:
- en
- no
model-index:
- name: x
  results: []
---
Text.
""",
    "named": "---\nmodel_name: A B\nmodel_creator: Me\nmodel_type: mine\nlicense: [mit, cc]\nurl: u\n---\n",
}


def general(folder, **options):
    ctx = Context()
    files = FolderFiles(folder)
    config = files.json("config.json") or {}
    values = general_metadata(
        files, name=folder.name, hub_id=None, config=config, parameter_counts=COUNTS, ctx=ctx, **options
    )
    return values, "\n".join(ctx.notes)


def reference(folder, overrides=None, model_name=None):
    metadata = gguf.Metadata.load(overrides, folder, model_name, COUNTS[0])
    metadata.size_label = metadata.size_label or gguf.size_label(*COUNTS)
    writer = gguf.GGUFWriter(None, "llama")
    writer.add_type("model")
    metadata.set_gguf_meta_model(writer)
    values = {key: entry.value for key, entry in writer.kv_data[0].items() if key != "general.architecture"}
    parts = (metadata.name, metadata.basename, metadata.finetune, metadata.version, metadata.size_label)
    return values, gguf.naming_convention(*parts, "q8_0") + ".gguf"


# A new release of the gguf package must not rename everybody's files.
@pytest.mark.parametrize(
    ("name", "file_name"),
    [
        ("granite-3.1-1b-a400m-instruct", "granite-3.1-1B-a400M-instruct-Q8_0.gguf"),
        ("bloom-1b1-v0.2", "bloom-1.1B-v0.2-Q8_0.gguf"),
        ("Phi-mini-128k-chat", "Phi-mini-128k-chat-Q8_0.gguf"),
        ("my model", "My-Model-32x138M-Q8_0.gguf"),
    ],
)
def test_default_names_stay_as_released(name, file_name, tmp_path):
    folder = write(tmp_path / name, {"config.json": {}})
    assert output_path(None, folder, general(folder)[0], "q8_0").name == file_name


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize(
    ("name", "former"),
    [("granite-3.1-1b-a400m-instruct", None), ("my model", None), ("checkpoint-500", "org/Base-1B-chat")],
)
def test_metadata_and_file_name_are_ggufs(card, name, former, tmp_path):
    generation = {"temperature": 0.6, "top_k": 20, "top_p": 0.95}
    files = {
        "README.md": CARDS[card],
        "config.json": {"_name_or_path": former},
        "generation_config.json": generation,
    }
    folder = write(tmp_path / name, files)
    values, notes = general(folder)
    expected, file_name = reference(folder)
    assert (list(values.items()), notes) == (list(expected.items()), "")
    assert isinstance(values["general.sampling.top_k"], np.int32)
    assert output_path(None, folder, values, "q8_0") == folder / file_name


def test_overrides_and_the_models_name_win(tmp_path):
    overrides = {
        "general.name": "Lost",
        "general.author": "Me",
        "general.license.name": "mine",
        "general.source.url": "https://example.org",
        "general.tags": ["a"],
        "general.base_models": [{"name": "Base", "doi": "1"}],
        "general.sampling.temp": 0.5,
    }
    folder = write(tmp_path / "x-1B", {"README.md": CARDS["usual"], "overrides.json": overrides})
    values, _ = general(folder, overrides=folder / "overrides.json", model_name="Chosen")
    assert values == reference(folder, folder / "overrides.json", "Chosen")[0]


@pytest.mark.parametrize(
    ("content", "error", "words"),
    [
        (None, UsageError, "does not exist"),
        ("{", SourceError, "JSON"),
        ([], SourceError, "object"),
        ({"general.name": 3}, SourceError, "general.name must be a text"),
        ({"general.tags": "a"}, SourceError, "list of texts"),
        ({"general.datasets": ["a"]}, SourceError, "list of objects"),
        ({"general.sampling.top_k": 0.5}, SourceError, "whole number"),
    ],
)
def test_bad_overrides_are_refused(content, error, words, tmp_path):
    write(tmp_path, {"overrides.json": content})
    with pytest.raises(error, match=words):
        general(tmp_path, overrides=tmp_path / "overrides.json")


def test_an_override_that_cannot_be_set_is_reported(tmp_path):
    write(tmp_path, {"overrides.json": {"general.nmae": "x", "general.license": "mit"}})
    values, notes = general(tmp_path, overrides=tmp_path / "overrides.json")
    assert "general.nmae" in notes
    assert values["general.license"] == "mit"


@pytest.mark.parametrize(
    "card",
    [
        "---\nlicense: [mit\ntags: x: y\n---\n",
        "---\n- a\n- b\n---\n",
        "---\ntags: " + "[" * 700 + "\n---\n",
        "---\nname: \x00\n---\n",
        "---\n? [a]\n: b\n---\n",
        "---\nlicense: *nowhere\n---\n",
        b"---\nname: caf\xe9\n---\n",
        f"---\na: &a {'x' * 5000}\nname: [{'*a,' * 300}]\n---\n",
    ],
    ids=range(8),
)
def test_broken_front_matter_costs_a_warning(card, tmp_path):
    converted = Converted(tmp_path, {"tokenizer.json": bpe(), "README.md": card})
    assert "README.md" in converted.notes
    assert converted.metadata["general.name"] == "Model"


def test_a_card_keeps_its_texts_as_written(tmp_path):
    card = (
        "\ufeff---\r\nversion: 1.10\r\nlanguage: [no, on]\r\ntags: [2024, {a: b}, [c]]\r\nlicense:\r\n---\r\n"
    )
    values, notes = general(write(tmp_path, {"README.md": card}))
    assert (values["general.version"], values["general.languages"], values["general.tags"]) == (
        "1.10",
        ["no", "on"],
        ["2024"],
    )
    assert ("general.license" in values, notes) == (False, "")


def test_an_unusable_sampling_default_is_left_out(tmp_path):
    generation = json.dumps({"temperature": float("nan"), "top_k": "many", "repetition_penalty": 1})
    values, notes = general(write(tmp_path, {"generation_config.json": generation}))
    assert {key: value for key, value in values.items() if "sampling" in key} == {
        "general.sampling.penalty_repeat": 1.0
    }
    assert "temperature" in notes
    assert "top_k" in notes


@pytest.mark.parametrize("key", ["name", "basename", "finetune", "version", "size_label"])
@pytest.mark.parametrize(
    "text",
    ["../../up", "/etc/x", "..\\up", "C:x", "\x1b[2J\n", "-rf", "{ftype}", "é" * 500, ".."],
    ids=range(9),
)
def test_a_checkpoints_text_cannot_steer_the_path(key, text, tmp_path):
    path = output_path(tmp_path, None, {f"general.{key}": text}, "q8_0")
    assert path.parent == tmp_path
    assert path.name.isprintable()
    assert path.name[0] not in ".-"
    assert not set(path.name) & set("\\:{")
    path.touch()


@pytest.mark.parametrize(
    ("dest", "vocab_only", "expected"),
    [
        (None, False, "Tiny-1B-Q4_K_M.gguf"),
        (None, True, "Tiny-vocab.gguf"),
        ("new/", False, "new/Tiny-1B-Q4_K_M.gguf"),
        (
            "{ftype}/a-{ftype}-{FTYPE}-{outtype}-{OUTTYPE}-{}-{x}.gguf",
            False,
            "{ftype}/a-q4_k_m-Q4_K_M-q4_k_m-Q4_K_M-q4_k_m-{x}.gguf",
        ),
    ],
)
def test_destinations(dest, vocab_only, expected):
    values = {"general.name": "Tiny", "general.size_label": "1B"}
    assert output_path(dest, None, values, "Q4_K_M", vocab_only) == Path(expected)


def test_a_name_that_llama_cpp_takes_for_phi3_still_loads(tmp_path):
    converted = Converted(tmp_path, {"tokenizer.json": bpe()}, model_name="Distilled from Phi-3")
    assert converted.ids("a")
    assert "Phi-3" in converted.notes


def test_the_default_file_goes_beside_the_checkpoint(tmp_path):
    folder = Converted(tmp_path, {"tokenizer.json": bpe(), "README.md": "---\nname: ../Out\n---\n"}).folder
    ggufsmith.convert(folder, vocab_only=True)
    assert [path.name for path in folder.glob("*.gguf")] == ["Out-vocab.gguf"]
