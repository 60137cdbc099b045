import json
import shutil

import gguf
import numpy as np
import pytest

import ggufsmith
from ggufsmith.cli.main import main
from ggufsmith.gguf_io.header import read_header
from support import llama, tiny
from support.converted import converted

EOS = "tokenizer.ggml.eos_token_id"
TEMPLATE = "tokenizer.chat_template"


@pytest.fixture
def path(tmp_path):
    return shutil.copyfile(converted("llama", "q8_0")[0], tmp_path / "m.gguf")


def data(path):
    return path.read_bytes()[read_header(path).data_offset :]


def field(path, key):
    found = gguf.GGUFReader(path).fields[key]
    return found.contents(), found.types[-1].name


def test_the_command_changes_metadata_and_nothing_else(path, tmp_path, capsys):
    original = converted("llama", "q8_0")[0]
    (tmp_path / "t.jinja").write_text("{{ messages[0].content }}\té", encoding="utf-8-sig")
    flags = ["--name", "New", "--eos-token", "<|endoftext|>", "--chat-template", str(tmp_path / "t.jinja")]
    assert main(["edit", str(path), *flags, "--set", "my.note=a=b", "--remove", "general.size_label"]) == 0
    assert f"{EOS}: 2 -> 0" in capsys.readouterr().out
    assert field(path, "general.name") == ("New", "STRING")
    assert field(path, EOS) == (0, "UINT32")
    assert field(path, TEMPLATE)[0] == "{{ messages[0].content }}\té"
    kept = [key for key in read_header(original).metadata if key != "general.size_label"]
    assert list(read_header(path).metadata) == [*kept, "my.note"]
    assert data(path) == data(original)
    assert np.array_equal(llama.logits(path)[1], llama.logits(original)[1])


@pytest.mark.parametrize(
    ("key", "given", "expected"),
    [
        ("llama.rope.freq_base", 50000, (50000.0, "FLOAT32")),
        ("llama.rope.scaling.factor", "4", (4.0, "FLOAT32")),
        ("llama.context_length", "64", (64, "UINT32")),
        ("tokenizer.ggml.add_bos_token", "True", (True, "BOOL")),
        ("tokenizer.ggml.eot_token_id", "1", (1, "UINT32")),
        ("general.sampling.top_k", "20", (20, "INT32")),
        ("general.tags", '["a", "b"]', (["a", "b"], "STRING")),
        ("general.name", "7", ("7", "STRING")),
        ("my.count:u64", "7", (7, "UINT64")),
        ("my.count", -7, (-7, "INT32")),
        ("my.list", [1, 0.5], ([1.0, 0.5], "FLOAT32")),
    ],
)
def test_a_value_takes_its_keys_type(path, key, given, expected):
    ggufsmith.edit(path, set={key: given})
    assert field(path, key.partition(":")[0]) == expected


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ({}, "Nothing to edit"),
        ({"set": {EOS: 352}}, "outside the vocabulary"),
        ({"set": {EOS: "-1"}}, "outside the vocabulary"),
        ({"set": {EOS: True}}, "not a whole number"),
        ({"set": {EOS: "<nope>"}}, "no token '<nope>'"),
        ({"set": {f"{EOS}:str": "2"}}, "reads it as u32"),
        ({"set": {"llama.context_length": 1.5}}, "not a whole number"),
        ({"set": {"llama.context_length": 2**32}}, "not a whole number"),
        ({"set": {"llama.rope.freq_base": "nan"}}, "not a finite"),
        ({"set": {"llama.contxt_length": "8"}}, "but it has llama.context_length"),
        ({"set": {"general.name": 7}}, "not text"),
        ({"set": {"general.tags": "a"}}, "not a list"),
        ({"set": {"my.key:u128": "1"}}, "no type"),
        ({"set": {"my.key": {}}}, "cannot hold a dict"),
        ({"set": {"": "x"}}, "printable ASCII"),
        ({"set": {"tokenizer.ggml.tokens": ["a"]}}, "352 rows"),
        ({"set": {"general.alignment": 64}}, "describes the tensors"),
        ({"set": {"general.name": "x"}, "remove": ["general.name"]}, "also to be removed"),
        ({"remove": ["tokenizer.ggml.tokens"]}, "cannot load"),
        ({"remove": ["tokenizer.chat_templat"]}, "no such key"),
    ],
)
def test_a_bad_edit_is_refused_and_changes_nothing(path, edits, message):
    before = path.read_bytes()
    with pytest.raises(ggufsmith.UsageError, match=message):
        ggufsmith.edit(path, **edits)
    assert path.read_bytes() == before


def test_risky_edits_warn(path):
    notes = ggufsmith.edit(path, set={EOS: "Ġthe", "llama.rope.freq_base": 7}, dry_run=True).notes
    assert "hyper-parameter" in notes[0]
    assert "an ordinary token" in notes[1]
    assert field(path, EOS)[0] == 2


def test_named_templates_stay_listed(path, tmp_path):
    templates = [{"name": "default", "template": "a"}, {"name": "tool_use", "template": "b"}]
    (tmp_path / "t.json").write_text(json.dumps({"chat_template": templates}))
    assert main(["edit", str(path), "--chat-template", str(tmp_path / "t.json")]) == 0
    assert field(path, "tokenizer.chat_templates")[0] == ["tool_use"]
    ggufsmith.edit(path, remove=[f"{TEMPLATE}.tool_use"])
    assert "tokenizer.chat_templates" not in read_header(path).metadata


def test_an_interrupt_leaves_the_file_as_it_was(path):
    def interrupt(progress):
        if progress.done == progress.total:
            raise KeyboardInterrupt

    before = path.read_bytes()
    with pytest.raises(KeyboardInterrupt):
        ggufsmith.edit(path, set={"general.name": "x"}, progress=interrupt)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_an_edit_made_meanwhile_is_not_lost(path):
    def compete(progress):
        if progress.done == progress.total:
            # As another program would, which does not heed our lock.
            theirs = ggufsmith.edit(path, path.with_name("theirs.gguf"), set={"general.name": "theirs" * 20})
            theirs.paths[0].replace(path)

    with pytest.raises(ggufsmith.SourceError, match="changed during the edit"):
        ggufsmith.edit(path, set={"general.name": "ours"}, progress=compete)
    assert field(path, "general.name")[0] == "theirs" * 20


def test_the_file_behind_a_link_is_left_alone(path, tmp_path):
    before = path.read_bytes()
    (tmp_path / "link.gguf").symlink_to(path)
    ggufsmith.edit(tmp_path / "link.gguf", set={"general.name": "x"})
    assert field(tmp_path / "link.gguf", "general.name")[0] == "x"
    assert path.read_bytes() == before


@pytest.mark.parametrize("dest", [None, "new/copy.gguf", "folder/"])
def test_a_split_model_still_loads(path, tmp_path, dest):
    assert llama.run("llama-gguf-split", "--split-max-tensors", 8, path, tmp_path / "part").returncode == 0
    parts = sorted(tmp_path.glob("part-*"))
    result = ggufsmith.edit(parts[-1], dest and f"{tmp_path}/{dest}", set={"general.name": "x" * 100})
    assert len(result.paths) == len(parts) > 1
    assert field(result.paths[0], "general.name")[0] == "x" * 100
    assert (field(parts[0], "general.name")[0] == "x" * 100) == (dest is None)
    assert np.array_equal(llama.logits(result.paths[0])[1], llama.logits(path)[1])


@pytest.mark.parametrize("options", [{"outtype": "q8align"}, {"outtype": "f16", "bigendian": True}])
def test_an_edit_and_its_reverse_give_the_same_bytes(tmp_path, options):
    path = tmp_path / "m.gguf"
    ggufsmith.convert(tiny.checkpoint("qwen3_moe"), path, **options)
    before = path.read_bytes()
    (change,) = ggufsmith.edit(path, set={"general.name": "x" * 33}).changes
    assert path.read_bytes() != before
    ggufsmith.edit(path, set={change.key: change.old})
    assert path.read_bytes() == before
