import json

import gguf
import numpy as np
import pytest

import ggufsmith
from ggufsmith.cli.main import main
from support import damage, tiny
from support.converted import converted


def test_it_agrees_with_ggufs_reader():
    path, _ = converted("qwen3_moe", "q4_0")
    found, reader = ggufsmith.inspect(path), gguf.GGUFReader(path)
    assert [(t.name, t.shape[::-1], t.type.upper(), t.size) for t in found.tensors] == [
        (t.name, tuple(t.shape), t.tensor_type.name, t.n_bytes) for t in reader.tensors
    ]
    fields = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    assert found.metadata.keys() == fields.keys()
    for key, value in fields.items():
        assert found.metadata[key] == (pytest.approx(value) if isinstance(value, float) else value)
    assert found.size == path.stat().st_size
    assert found.parameters == tiny.model("qwen3_moe").num_parameters()
    assert found.parameters == sum(group.parameters for group in found.groups)
    bits = {group.name: group.bits_per_weight for group in found.groups}
    assert (bits["routed experts"], bits["attention"], bits["routers"], bits["output head"]) == (
        4.5,
        4.5,
        32,
        8.5,
    )


def test_q8align_counts_both_planes_and_each_weight_once():
    groups = ggufsmith.inspect(converted("qwen3_moe", "q8align")[0]).groups
    assert [group.bits_per_weight for group in groups if group.name == "routed experts"] == [10]


def test_text_from_the_file_cannot_steer_the_terminal_or_break_the_json(tmp_path, capsys):
    odd = {"general.name": "\x1b[2J\udcff", "k\x1b\n": float("nan"), "list": np.array([np.inf], np.float32)}
    path = damage.rewritten(converted("llama")[0], tmp_path / "m.gguf", odd)
    assert main(["inspect", str(path)]) == 0
    shown = capsys.readouterr().out
    assert "\x1b" not in shown
    assert "blk.1.attn_q.weight" in shown
    assert "bits/weight" in shown
    assert main(["inspect", str(path), "--json"]) == 0
    metadata = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)["metadata"]
    assert [metadata[key] for key in odd] == ["\x1b[2J\udcff", "nan", ["inf"]]


def test_one_key_is_printed_exactly(capsys):
    path = str(converted("llama")[0])
    assert main(["inspect", path, "--key", "tokenizer.chat_template"]) == 0
    assert capsys.readouterr().out == tiny.CHAT_TEMPLATE
    assert main(["inspect", path, "--key", "llama.blocks_count"]) == 2
    assert "Try llama.block_count" in capsys.readouterr().err


def test_a_truncated_file_is_an_error_message(tmp_path, capsys):
    (tmp_path / "m.gguf").write_bytes(converted("llama")[0].read_bytes()[:-100])
    assert main(["inspect", str(tmp_path / "m.gguf")]) == 1
    assert "m.gguf is damaged" in capsys.readouterr().err
