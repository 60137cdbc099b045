"""Finding an architecture, ours or another package's."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from ggufsmith.archs import registry
from ggufsmith.errors import SourceError, UnsupportedError
from support import matching, tiny

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize(
    "config",
    [
        {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "llama"},
        {"architectures": ["Qwen3MoeModel"]},
        {"architectures": ["FSDPQwen3MoeForCausalLM"]},
        {"architectures": None, "model_type": "qwen3_moe"},
        {"text_config": {"model_type": "qwen3_moe"}},
    ],
)
def test_finds(config):
    assert registry.find(config).name == "qwen3moe"


@pytest.mark.parametrize(
    ("config", "nearest"),
    [
        ({"architectures": ["Qwen3MoForCausalLM"]}, "Qwen3MoeForCausalLM"),
        ({"architectures": ["LlamaForSequenceClassification"], "model_type": "llama"}, "LlamaForCausalLM"),
        ({"model_type": "granite_moe"}, "granitemoe"),
    ],
)
def test_suggests_the_nearest(config, nearest):
    with pytest.raises(UnsupportedError, match=f"The nearest is {nearest}\\."):
        registry.find(config)


@pytest.mark.parametrize("config", [[], {}, {"architectures": [1]}, {"model_type": 3}])
def test_a_config_must_name_its_model(config):
    with pytest.raises(SourceError):
        registry.find(config)


def test_the_table_of_models_is_current(tmp_path):
    page = (DOCS / "models.md").read_text(encoding="utf-8")
    copy = tmp_path / "models.md"
    copy.write_text(re.sub(r".*`DbrxForCausalLM`.*\n", "", page), encoding="utf-8")
    subprocess.run([sys.executable, DOCS.parent / "tools" / "write_model_table.py", copy], check=True)
    assert copy.read_text(encoding="utf-8") == page, "run python tools/write_model_table.py"


def test_the_plug_in_from_the_docs_installs_and_converts(tmp_path):
    page = (DOCS / "adding-an-architecture.md").read_text(encoding="utf-8")
    code, project = (
        re.search(f"```{language}\n(.*?)```", page, re.DOTALL)[1] for language in ("python", "toml")
    )
    package, site = tmp_path / "package", tmp_path / "site"
    package.mkdir()
    (package / "ggufsmith_arcee.py").write_text(code)
    (package / "pyproject.toml").write_text(project + 'broken = "no_such_module"\n')
    install = [
        "install",
        "--quiet",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        "--target",
        site,
        package,
    ]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)

    def convert(source):
        script = "import sys, ggufsmith; ggufsmith.convert(*sys.argv[1:], outtype='f32')"
        path = os.pathsep.join([str(site), *filter(None, [os.environ.get("PYTHONPATH")])])
        command = [sys.executable, "-c", script, source, tmp_path / "model.gguf"]
        return subprocess.run(command, env={**os.environ, "PYTHONPATH": path}, capture_output=True, text=True)

    reference = tiny.model("arcee")
    source = tiny.save(reference, tmp_path / "arcee")
    done = convert(source)
    assert done.returncode == 0, done.stderr
    assert matching.worst_error(tmp_path / "model.gguf", reference) < 1e-9

    unknown = matching.altered(source, tmp_path / "unknown", config={"model_type": "other"})
    assert "the plug-in broken (no_such_module) did not load" in convert(unknown).stderr


@pytest.mark.parametrize("name", ["T5Model", "MPNetForMaskedLM", "MambaForCausalLM", "Qwen9ForCausalLM"])
def test_an_unrelated_model_is_pointed_to_llama_cpp(name):
    with pytest.raises(UnsupportedError, match=r"convert_hf_to_gguf.*ggufsmith quantize") as raised:
        registry.find({"architectures": [name]})
    assert "nearest" not in str(raised.value)
