"""Fuzzes a reader with atheris under a memory cap. Any exception but our own, or a hang, is a fault.

Needs `pip install atheris`, and transformers for the seeds of `config`. Inputs that show a fault are kept
in the work folder; pass one as --replay to see it again.
"""

import argparse
import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import atheris

READERS = ("safetensors", "gguf", "config")


def reader_for(name: str, folder: Path) -> Callable[[bytes], None]:
    with atheris.instrument_imports(include=["ggufsmith"]):
        from ggufsmith.archs import registry
        from ggufsmith.base.context import Context
        from ggufsmith.base.scratch import Scratch
        from ggufsmith.errors import GgufsmithError
        from ggufsmith.gguf_io.header import encode_header
        from ggufsmith.model.loading import declared_model
        from ggufsmith.source.checkpoint import SourceOptions, open_checkpoint
        from ggufsmith.source.elements import row_count
        from ggufsmith.source.gguf_file import open_gguf
        from ggufsmith.source.stored import Stored

        registry.supported()

    def read_some(tensors: dict[str, Stored]) -> None:
        for tensor in tensors.values():
            rows = row_count(tensor.shape)
            if rows and 0 not in tensor.shape:
                list(tensor.spans(rows - 1, rows))
                tensor.read(max(0, rows - 3), rows, Scratch())

    def safetensors(data: bytes) -> None:
        """The header's metadata doubles as the config, so that the decoders are reached too."""
        (folder / "model.safetensors").write_bytes(data)
        config = {}
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            config["quantization_config"] = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])[
                "__metadata__"
            ]
        (folder / "config.json").write_text(json.dumps(config))
        read_some(open_checkpoint(folder, SourceOptions(), Context()).tensors)

    def gguf(data: bytes) -> None:
        (folder / "model.gguf").write_bytes(data)
        read_some(dict(open_gguf(folder / "model.gguf").tensors))

    def config(data: bytes) -> None:
        (folder / "config.json").write_bytes(data)
        settings = open_checkpoint(folder, SourceOptions(), Context(), weights=False).config
        declared = declared_model(settings, None)
        encode_header(declared.metadata, [])
        shapes = {leaf.name: leaf.shape for view in declared.tensors.values() for leaf in view.leaves()}
        declared_model(settings, shapes)

    read = {"safetensors": safetensors, "gguf": gguf, "config": config}[name]

    def run(data: bytes) -> None:
        with suppress(GgufsmithError):
            read(data)

    return run


def fuzz(args: argparse.Namespace) -> None:
    from fuzz_inputs import mutated_json, mutated_safetensors

    def mutate(data: bytes, largest: int, seed: int) -> bytes:
        """Changing bytes rarely gets past a JSON parser, so most changes are made to the parsed value."""
        chance = random.Random(seed)
        if args.reader != "gguf" and chance.random() < 0.8:
            with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
                changed = (mutated_json if args.reader == "config" else mutated_safetensors)(data, chance)
                if len(changed) <= largest:
                    return changed
        return bytes(atheris.Mutate(data, largest))

    def run(data: bytes) -> None:
        """libFuzzer's own limit is on the clock, which says little on a busy machine."""
        read(data)
        count = next(executions)
        if time.process_time() - started >= args.seconds:
            print(
                f"{args.reader}: no fault in {count:,} executions, {args.seconds} s of CPU time", flush=True
            )
            os._exit(0)

    # The library must not print, and a warning would.
    warnings.simplefilter("error", RuntimeWarning)
    read = reader_for(args.reader, args.scratch)
    flags = [f"-rss_limit_mb={args.memory_mb}", f"-malloc_limit_mb={args.memory_mb}", "-max_len=32768"]
    flags += [f"-timeout={args.hang_seconds}", f"-artifact_prefix={args.work}/{args.reader}-"]
    inputs = args.replay or args.work / args.reader
    executions, started = itertools.count(1), time.process_time()
    atheris.Setup([sys.argv[0], *flags, str(inputs)], run, custom_mutator=mutate)
    atheris.Fuzz()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reader", choices=READERS)
    parser.add_argument("--work", type=Path, required=True, help="a folder for the corpus and the findings")
    parser.add_argument("--seconds", type=int, default=600, help="of CPU time")
    parser.add_argument("--memory-mb", type=int, default=1024)
    parser.add_argument("--hang-seconds", type=int, default=60, help="raise it on a busy machine")
    parser.add_argument("--replay", type=Path)
    parser.add_argument("--scratch", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.scratch:
        fuzz(args)
        return
    corpus = args.work / args.reader
    if not corpus.exists():
        # In a process of its own, so that transformers' memory does not count against the cap.
        subprocess.run(
            [sys.executable, Path(__file__).with_name("fuzz_inputs.py"), args.reader, corpus], check=True
        )
    # libFuzzer never returns, so it is its parent that cleans up.
    with tempfile.TemporaryDirectory() as scratch:
        status = subprocess.run([sys.executable, *sys.argv, "--scratch", scratch], check=False).returncode
    if status:
        sys.exit(f"{args.reader}: a fault; its input is in {args.work}")


if __name__ == "__main__":
    main()
