import json
import shutil
import subprocess
import sys

import gguf
import pytest

import ggufsmith
from ggufsmith.cli import console
from ggufsmith.cli.main import COMMANDS, convert_hf_to_gguf, main
from support import llama, tiny

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def imported_by(*arguments):
    code = (
        "import atexit, sys; from ggufsmith.cli.main import main;"
        "atexit.register(lambda: print(*sys.modules, file=sys.stderr)); sys.exit(main())"
    )
    done = subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return set(done.stderr.split())


def command(capsys, *arguments):
    status = convert_hf_to_gguf(list(map(str, arguments)))
    return status, *capsys.readouterr()


@pytest.mark.parametrize("name", COMMANDS)
def test_help_imports_nothing_heavy(name):
    assert not imported_by(name, "--help") & {"numpy", "gguf", "huggingface_hub", "torch"}


def test_a_conversion_imports_no_torch(tmp_path):
    modules = imported_by("convert", tiny.checkpoint("dbrx"), "--outfile", tmp_path / "model.gguf")
    assert "numpy" in modules and not modules & {"torch", "transformers", "huggingface_hub", "ray"}


def test_a_real_model_from_the_hub_answers_a_question(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, out, _ = command(capsys, SMOL, "--outtype", "q8_0", "--verify")
    (path,) = tmp_path.iterdir()
    assert status == 0 and out.count("\n") == 1 and "verified" in out
    assert path.name == "HuggingFaceTB-SmolLM2-135M-Instruct-q8_0.gguf"
    question = ("-p", "What is the capital of France?", "--jinja", "--single-turn")
    answer = llama.run("llama-completion", "-m", path, *question, "-n", 24, "--temp", 0, "-t", 1, "-c", 256)
    assert "Paris" in answer.stdout, answer.stderr[-2000:]


def test_a_dry_run_prints_each_type_and_the_exact_size(tmp_path, capsys):
    arguments = (tiny.checkpoint("qwen3_moe"), "--outtype", "q4_k_m", "--outfile", tmp_path / "model.gguf")
    status, out, _ = command(capsys, *arguments, "--dry-run")
    assert status == 0 and not list(tmp_path.iterdir())
    assert command(capsys, *arguments)[0] == 0
    assert f"exactly {(tmp_path / 'model.gguf').stat().st_size} bytes" in out
    assert "rows do not fit q4_k" in out
    lines = {line.split()[0]: line.split() for line in out.splitlines()}
    for tensor in gguf.GGUFReader(tmp_path / "model.gguf").tensors:
        assert tensor.tensor_type.name.lower() in lines[tensor.name]


def test_llama_cpps_flags_are_taken(tmp_path, capsys):
    (tmp_path / "card.json").write_text(json.dumps({"general.author": "Somebody"}))
    status, out, _ = command(
        capsys,
        *(tiny.checkpoint("llama"), "--outtype", "f16", "--outfile", tmp_path / "m-{ftype}.gguf"),
        *("--model-name", "Named", "--metadata", tmp_path / "card.json", "--verbose", "--no-mtp"),
        *("--use-temp-file", "--no-lazy"),
    )
    assert status == 0 and "token_embd.weight" in out
    fields = gguf.GGUFReader(tmp_path / "m-f16.gguf").fields
    assert (fields["general.name"].contents(), fields["general.author"].contents()) == ("Named", "Somebody")
    assert "DbrxForCausalLM" in command(capsys, "--print-supported-models")[1]


@pytest.mark.parametrize("flag", ["--mistral-format", "--fuse-qkv", "--target-model-dir=x"])
def test_a_flag_that_we_lack_is_refused_by_name(flag, capsys):
    status, _, err = command(capsys, flag, "some/model")
    assert status == 1 and f"{flag.partition('=')[0]} is not supported" in err


def test_errors_are_one_message_with_the_checkpoints_text_made_harmless(tmp_path, capsys):
    source = shutil.copytree(tiny.checkpoint("llama"), tmp_path / "source")
    config = {"architectures": ["Lama\x1b[2J\u202eForCausalLM"]}
    (source / "config.json").write_text(json.dumps(config))
    assert main(["convert", str(source)]) == 1
    err = capsys.readouterr().err
    assert err.startswith("error: ") and err.rstrip("\n").replace("\n", "").isprintable()
    assert command(capsys)[0] == 2


def test_a_terminal_gets_a_bar_in_bytes(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with console.progress_bar() as progress:
        progress(ggufsmith.Progress("writing", 1_000_000, 4_000_000))
    assert "1.00M/4.00M" in capsys.readouterr().err


def test_the_library_prints_nothing(tmp_path, capfd):
    source = tiny.checkpoint("llama")
    capfd.readouterr()
    assert ggufsmith.convert(source, tmp_path / "model.gguf", "q4_k_m").notes
    assert capfd.readouterr() == ("", "")
