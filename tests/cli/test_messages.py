import re

import pytest

import ggufsmith
from ggufsmith.cli.main import main
from ggufsmith.commands.estimate import catalogue
from ggufsmith.commands.evaluate.model_files import open_models
from ggufsmith.errors import SourceError
from support import tiny
from support.opening import noting
from support.stacks import write_stack


def printed(capsys, *arguments):
    assert main(list(map(str, arguments))) == 0
    captured = capsys.readouterr()
    return captured.out + captured.err


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("qwen3-235b", "qwen3-235b-a22b"),
        ("Qwen3-235B-A22B-Thinking", "qwen3-235b-a22b"),
        ("lama-70b", "llama-70b"),
        ("qwen3-8b", None),
        ("llama-7b", None),
    ],
)
def test_the_catalogue_suggests_no_other_model(name, meant):
    assert getattr(catalogue.nearest(name), "name", None) == meant


def test_a_plan_is_exact_only_without_calibration(text, tmp_path, capsys):
    plan = ("convert", tiny.checkpoint("llama"), "--outfile", tmp_path, "--outtype", "q4_0", "--dry-run")
    assert "exactly" in printed(capsys, *plan)
    assert "exactly" not in printed(capsys, *plan, "--calibration", text)


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("general.sampling.top_k=int:20", "INT32"),
        ("llama.context_length=int:64", "UINT32"),
        ("mine.offset=int:-1", "INT32"),
        ("mine.count=int:5000000000", "UINT64"),
    ],
)
def test_an_overridden_integer_has_the_type_of_its_key(override, expected, tmp_path, capsys):
    import gguf

    source = ggufsmith.convert(tiny.checkpoint("llama"), tmp_path / "a.gguf", "f16").path
    printed(capsys, "quantize", "--override-kv", override, source, tmp_path / "b.gguf", "copy")
    key, number = override.split("=int:")
    field = gguf.GGUFReader(tmp_path / "b.gguf").fields[key]
    assert (field.types[0].name, field.contents()) == (expected, int(number))


def test_a_pattern_gives_each_model_once(tmp_path):
    import gguf

    first = ggufsmith.convert(tiny.checkpoint("llama"), tmp_path / "a.gguf", "f16", split_max_tensors=8).path
    writer = gguf.GGUFWriter(tmp_path / "imatrix.gguf", "")
    writer.add_type("imatrix")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    notes = []
    assert [file.paths[0] for file in open_models(sorted(tmp_path.glob("*.gguf")), noting(notes))] == [first]
    assert re.search(r"imatrix\.gguf is an importance matrix", notes[0])
    with pytest.raises(SourceError, match="an importance matrix"):
        open_models([tmp_path / "imatrix.gguf"], noting(None))


def test_each_model_has_one_figure_and_one_warning_that_names_it(tmp_path, capsys):
    source = write_stack(tmp_path / "in.gguf", width=96)
    flags = ("quantize", "--dry-run", "--split-max-tensors", 8)
    said = printed(capsys, *flags, source, tmp_path / "{ftype}.gguf", "q4_k_m,q5_k_m")
    assert len(re.findall(r"[\d.]+ bits per weight", said)) == 2
    assert re.findall(r"warning: in the (\w+) file some rows", said) == ["Q4_K_M", "Q5_K_M"]
