"""Runs a file in the real llama.cpp."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ggufsmith.base.scratch import Scratch
from ggufsmith.errors import UnsupportedError, reported_as
from ggufsmith.source.gguf_file import open_gguf

BIN_VARIABLE = "GGUFSMITH_LLAMA_BIN"
# Flash attention and an f16 cache would each add an error of their own.
_EXACT = ("-fa", "off", "-ctk", "f32", "-ctv", "f32")
_QUOTED_LINES = 3
_OUT_OF_ROOM = "GGML_ASSERT(obj_new)"
_LENGTHENINGS = 3


class Refusal(Exception):
    """llama.cpp started, and did not get through the file."""


def find_program(*, embedding: bool = False) -> str:
    # llama-embedding only prints its vectors, and on a busy machine exits before it has printed them all.
    name = "llama-debug" if embedding else "llama-results"
    folder = os.environ.get(BIN_VARIABLE)
    found = (folder and shutil.which(name, path=folder)) or shutil.which(name)
    if not found:
        raise UnsupportedError(
            f"Comparing logits needs llama.cpp's {name}, which is not in ${BIN_VARIABLE} or on PATH. "
            "Install it with `conda install -c conda-forge llama.cpp`, or build it in a llama.cpp checkout "
            f"with `cmake -B build && cmake --build build --target {name}` and set {BIN_VARIABLE} to "
            "that build/bin folder."
        )
    return found


def run_prompt(path: Path, text: str, threads: int) -> tuple[str, list[int], NDArray[np.float32]]:
    """The text as it was run, its token ids, and the logits after each.

    llama-results leaves no room for padding its arrays to 16 bytes, so with an odd vocabulary size it aborts
    on some numbers of tokens. The text is then made a word longer.
    """
    for _ in range(_LENGTHENINGS):
        try:
            return text, *_results(path, text, threads)
        except Refusal as refusal:
            if _OUT_OF_ROOM not in str(refusal):
                raise
        text += " a"
    return text, *_results(path, text, threads)


def _results(path: Path, text: str, threads: int) -> tuple[list[int], NDArray[np.float32]]:
    with tempfile.TemporaryDirectory(prefix="ggufsmith-", ignore_cleanup_errors=True) as folder:
        results = Path(folder, "results.gguf")
        done = _run(find_program(), path, text, threads, "--output", results)
        if not results.exists():
            raise Refusal(f"no results: {_complaint(done.stderr)}")
        tensors = open_gguf(results).tensors
        ids = tensors["tokens"].read_blocks(0, 1, Scratch()).view(np.int32)[0].tolist()
        rows = tensors["logits"].shape[0]
        return ids, tensors["logits"].read(0, rows, Scratch()).reshape(len(ids), -1)


def run_embedding(path: Path, text: str, threads: int) -> tuple[list[int], NDArray[np.float32]]:
    """The text's token ids, and its vector as the file pools it, or each token's in a row. Not normalised."""
    with tempfile.TemporaryDirectory(prefix="ggufsmith-", ignore_cleanup_errors=True) as folder:
        saving = ("--embedding", "--embd-normalize", -1, "--save-logits", "--logits-output-dir", folder)
        done = _run(find_program(embedding=True), path, text, threads, *saving, "-ub", _context(text))
        saved = {file.name.rpartition("-")[2]: file for file in Path(folder).glob("*.bin")}
        if not saved.keys() >= {"tokens.bin", "embeddings.bin"}:
            raise Refusal(f"no embedding: {_complaint(done.stderr)}")
        ids = np.fromfile(saved["tokens.bin"], np.int32).tolist()
        return ids, np.fromfile(saved["embeddings.bin"], np.float32)


def _context(text: str) -> int:
    """A token holds a byte at least, but SentencePiece spells a space in three."""
    return 3 * len(text.encode()) + 16


def _run(
    program: str, path: Path, text: str, threads: int, *options: object
) -> subprocess.CompletedProcess[str]:
    context = _context(text)
    with tempfile.TemporaryDirectory(prefix="ggufsmith-", ignore_cleanup_errors=True) as folder:
        prompt = Path(folder, "prompt.txt")
        # llama.cpp drops one final newline from a prompt file.
        prompt.write_bytes(text.encode() + b"\n")
        files = ("-m", path.absolute(), "-f", prompt, "--no-escape")
        sizes = ("-c", context, "-b", context, "-t", threads, "--poll", 0, "-ngl", 0, "--fit", "off")
        with reported_as(UnsupportedError, OSError, about=f"cannot start {program}"):
            done = subprocess.run(
                [program, *map(str, (*files, *sizes, *_EXACT, *options))],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                check=False,
            )
    if done.returncode != 0:
        raise Refusal(f"exit status {done.returncode}: {_complaint(done.stderr)}")
    return done


def _complaint(log: str) -> str:
    lines = [line.strip() for line in log.splitlines() if line.strip()]
    errors = [line for line in lines if "error" in line.lower() or "ASSERT" in line]
    return " | ".join(errors[:_QUOTED_LINES] or lines[-_QUOTED_LINES:])
