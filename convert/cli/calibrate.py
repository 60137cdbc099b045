"""`ggufsmith calibrate`"""

import argparse
import dataclasses
import inspect
import statistics

from ggufsmith.calibration.settings import COVERAGES, DEFAULT_CONTEXT, DEFAULT_TOKENS
from ggufsmith.cli import console


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a checkpoint's folder, or its id on the hub")
    add("--text", "--calibration", required=True, help="plain text, or JSON Lines of texts or of chats")
    add("-o", "--outfile", default="imatrix.gguf", help="the file to write (default: %(default)s)")
    add(
        "--tokens",
        "--calibration-tokens",
        type=int,
        metavar="N",
        help=f"how many tokens to run (default: {DEFAULT_TOKENS}, or all of a shorter text)",
    )
    add(
        "--context",
        type=int,
        default=DEFAULT_CONTEXT,
        metavar="N",
        help="tokens a chunk (default: %(default)s)",
    )
    add(
        "--expert-coverage",
        choices=COVERAGES,
        default="auto",
        help="give an expert its routed tokens, all tokens, or more only while it is starved (the default)",
    )
    add("--device", default="cpu", help="cpu (the default), cuda or cuda:N")
    add("--threads", type=int, metavar="N", help="default: every core that the process may use")
    add("--lora", metavar="DIR", help="merge this PEFT adapter first")
    add("--revision", help="the hub's branch, tag or commit")
    add("--remote", action="store_true", help="read the weights from the hub, with no copy on disk")
    add("--pre-tokenizer", metavar="NAME", help="as for a conversion")
    add("--json", action="store_true", help="print the report as JSON, with every expert's tokens")


def run(args: argparse.Namespace) -> int:
    from ggufsmith.commands.calibrate import calibrate

    parameters = inspect.signature(calibrate).parameters.keys() - {"source"}
    with console.progress_bar() as progress:
        options = {name: value for name, value in vars(args).items() if name in parameters}
        result = calibrate(args.source, args.outfile, progress=progress, **options)
    for note in result.notes:
        console.warn(note)
    if args.json:
        console.say_json(dataclasses.asdict(result))
        return 0
    if result.coverage:
        header = ("layer", "fewest routed", "median", "most", "never chosen", "given more", "fewest seen")
        rows = [
            (
                layer.layer,
                min(layer.routed),
                statistics.median_low(layer.routed),
                max(layer.routed),
                layer.routed.count(0),
                sum(seen > routed for seen, routed in zip(layer.seen, layer.routed, strict=True)),
                min(layer.seen),
            )
            for layer in result.coverage
        ]
        console.say(f"Tokens an expert:\n{console.table(header, rows)}\n")
    console.say(f"Wrote {result.path}: {len(result.tensors)} tensors from {result.tokens:,} tokens")
    return 0
