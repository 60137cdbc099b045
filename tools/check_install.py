"""Installs the project outside the checkout, as a user would, and converts a real model with no torch."""

import argparse
import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROBE = """
import importlib.util, pathlib, sys
import ggufsmith
from ggufsmith.quant import codec

assert pathlib.Path(ggufsmith.__file__).is_relative_to(sys.prefix), "the checkout was imported"
for stranger in ("torch", "convert", "archs", "quant"):
    assert importlib.util.find_spec(stranger) is None, f"{stranger} is installed"
for name in ggufsmith.__all__:
    getattr(ggufsmith, name)
print("packers:", codec.simd_path(), "- DBRX:", ggufsmith.estimate("dbrx").parameters, "parameters")
"""


def wheel_from_sdist(folder: Path) -> str:
    subprocess.run(
        [sys.executable, "-m", "build", "--outdir", folder, ROOT], check=True, stdout=subprocess.DEVNULL
    )
    return str(next(folder.glob("*.whl")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "origin", choices=("wheel", "git"), help="a wheel built from the sdist, or the last commit"
    )
    origin = parser.parse_args().origin
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        requirement = wheel_from_sdist(folder) if origin == "wheel" else f"git+{ROOT.as_uri()}"
        venv.create(folder / "venv", with_pip=True)
        programs = folder / "venv" / ("Scripts" if os.name == "nt" else "bin")
        for program, *arguments in (
            ("python", "-m", "pip", "install", "--quiet", requirement),
            ("python", "-c", PROBE),
            ("convert_hf_to_gguf", MODEL, "--outtype", "q4_0", "--outfile", "model.gguf", "--verify"),
        ):
            subprocess.run([programs / program, *arguments], cwd=folder, check=True)


if __name__ == "__main__":
    main()
