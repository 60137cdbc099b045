"""The programs, and the one place where an error becomes a message and an exit code."""

import argparse
import atexit
import contextlib
import gc
import importlib
import os
import sys
from collections.abc import Sequence

from ggufsmith.base import interrupts
from ggufsmith.cli import console
from ggufsmith.errors import GgufsmithError, UsageError

COMMANDS = {
    "convert": "turn a Hugging Face checkpoint into a GGUF file",
    "convert-lora": "turn a PEFT LoRA adapter into a GGUF file of its own",
    "quantize": "turn a GGUF file into one of another type",
    "plan": "show what a model will weigh, and how it divides between ranks",
    "calibrate": "write an importance matrix from a text",
    "verify": "check that a GGUF file is still its source",
    "evaluate": "measure how far GGUF files' predictions are from their source's",
    "inspect": "show a GGUF file's metadata and tensors",
    "edit": "set or remove a GGUF file's metadata",
    "restore": "turn a GGUF file back into a Hugging Face folder",
}
_FAILED, _MISUSED, _INTERRUPTED, _PIPE_CLOSED = 1, 2, 130, 141


def main(arguments: Sequence[str] | None = None) -> int:
    """`ggufsmith COMMAND ...`"""
    arguments = sys.argv[1:] if arguments is None else arguments
    if arguments and arguments[0] in COMMANDS:
        return _run(arguments[0], f"ggufsmith {arguments[0]}", arguments[1:])
    from ggufsmith import __version__

    parser = argparse.ArgumentParser(prog="ggufsmith", description="Make, check and take apart GGUF files.")
    parser.add_argument("--version", action="version", version=f"ggufsmith {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    parser.parse_args(arguments or ["--help"])
    return _MISUSED


def convert_hf_to_gguf(arguments: Sequence[str] | None = None) -> int:
    """`convert_hf_to_gguf ...`, which is `ggufsmith convert ...`"""
    return _run("convert", "convert_hf_to_gguf", arguments)


def convert_lora_to_gguf(arguments: Sequence[str] | None = None) -> int:
    """`convert_lora_to_gguf ...`, which is `ggufsmith convert-lora ...`"""
    return _run("convert-lora", "convert_lora_to_gguf", arguments)


def _run(name: str, program: str, arguments: Sequence[str] | None) -> int:
    with interrupts.raised():
        try:
            return _run_command(name, program, arguments)
        except KeyboardInterrupt as error:
            # After a hang-up there may be no terminal to write to.
            with contextlib.suppress(OSError):
                console.fail(_with_notes("Interrupted.", error))
            return _INTERRUPTED


def _run_command(name: str, program: str, arguments: Sequence[str] | None) -> int:
    command = importlib.import_module(f"ggufsmith.cli.{name.replace('-', '_')}")
    summary = COMMANDS[name]
    parser = argparse.ArgumentParser(prog=program, description=f"{summary[0].upper()}{summary[1:]}.")
    command.add_arguments(parser)
    parsed = parser.parse_args(arguments)
    # Python would scan every object again on its way out, which is a tenth of a small conversion.
    atexit.register(gc.freeze)
    try:
        return int(command.run(parsed))
    except GgufsmithError as error:
        console.fail(_with_notes(str(error), error))
        return _MISUSED if isinstance(error, UsageError) else _FAILED
    except MemoryError as error:
        console.fail(_with_notes("Out of memory. Close other programs, or use fewer threads.", error))
        return _FAILED
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except OSError as error:
        console.fail(_with_notes(str(error), error))
        return _FAILED


def _with_notes(message: str, error: BaseException) -> str:
    return "\n".join([message, *getattr(error, "__notes__", ())])
