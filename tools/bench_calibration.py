"""Calibrated files beside llama-quantize's with an importance matrix: divergence, time and memory.

    python tools/bench_calibration.py --llama-cpp TREE --llama-bin BUILD/bin --model FOLDER \
        --calibration TEXT --text OTHER_TEXT --work DIR Q4_K_M Q4_0 --target --imatrix

What is already in the work folder is reused and not timed again, so empty it after any change.
"""

import argparse
import statistics
import sys
from pathlib import Path

import numpy as np
from bench_quality import FIGURES, figures, perplexity_log
from measuring import CONVERT, Command, Cost, measure

from ggufsmith.cli.console import table
from ggufsmith.gguf_io.imatrix_files import open_imatrix

CONTEXT = 512
# Q4_0 is compared with every matrix in that one type.
PURE = ("--pure", "--token-embedding-type", "q6_k")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("outtypes", nargs="+", metavar="TYPE")
    add("--llama-cpp", type=Path, required=True, help="a llama.cpp source tree")
    add("--llama-bin", type=Path, required=True, help="a natively built llama.cpp's programs")
    add("--model", type=Path, required=True, help="a checkpoint's folder")
    add("--calibration", type=Path, required=True, help="the text that both sides calibrate on")
    add("--text", type=Path, required=True, help="the text to score on")
    add("--work", type=Path, required=True, help="a folder for files and logs")
    add("--tokens", type=int, default=16384, help="calibration tokens (default: %(default)s)")
    add("--coverages", default="auto", help="expert coverages to compare, such as routed,all,auto")
    add("--target", action="store_true", help="also fit our types to the size of each of the peer's files")
    add("--imatrix", action="store_true", help="also compare our routed importance matrix with the peer's")
    add("--chunks", type=int, default=16, help="chunks of 512 tokens to score on (default: %(default)s)")
    add("--threads", type=int, default=2)
    return parser.parse_args()


def made(output: Path, *command: object) -> Cost | None:
    """What making the file cost, or None if it was there."""
    words: Command = [str(word) for word in command]
    return None if output.exists() else measure(words, outputs=[output])


def row(
    args: argparse.Namespace, outtype: str, maker: str, file: Path, costs: list[Cost | None]
) -> list[str]:
    known = [cost for cost in costs if cost]
    spent = ["", ""]
    if len(known) == len(costs):
        spent = [f"{sum(c.seconds for c in known):.0f}", f"{max(c.peak_bytes for c in known) / 1e6:.0f}"]
    return [outtype, maker, *figures(args, file), *spent]


def imatrix_differences(ours: Path, peers: Path) -> list[float]:
    """For each tensor in both files, the relative norm of the difference of its sums of squares."""
    first, second = open_imatrix(ours), open_imatrix(peers)
    differences = []
    for name in first.entries.keys() & second.entries.keys():
        mine, theirs = (file.read(file.entries[name].sums) for file in (first, second))
        differences.append(float(np.linalg.norm(mine - theirs) / np.linalg.norm(theirs)))
    return differences


def main() -> None:
    args = parse_arguments()
    args.work.mkdir(parents=True, exist_ok=True)
    base, imatrix = args.work / "base.gguf", args.work / f"peer-{args.tokens}.imatrix.gguf"
    converter = (sys.executable, args.llama_cpp / "convert_hf_to_gguf.py", args.model, "--outtype", "bf16")
    gatherer = (args.llama_bin / "llama-imatrix", "-m", base, "-f", args.calibration, "-t", args.threads)
    first_steps = [
        made(base, *converter, "--outfile", base),
        made(imatrix, *gatherer, "-c", CONTEXT, "--chunks", args.tokens // CONTEXT, "-o", imatrix),
    ]
    perplexity_log(args, base, "-f", args.text)
    common = (
        "--calibration",
        args.calibration,
        "--calibration-tokens",
        args.tokens,
        "--threads",
        args.threads,
    )

    rows = []
    for outtype in args.outtypes:
        flags = PURE if outtype.upper() == "Q4_0" else ()
        peers = args.work / f"peer-{args.tokens}-{outtype}.gguf"
        quantizer = (args.llama_bin / "llama-quantize", "--imatrix", imatrix, *flags)
        cost = made(peers, *quantizer, base, peers, outtype, args.threads)
        rows.append(row(args, outtype, "llama.cpp", peers, [*first_steps, cost]))
        variants: dict[str, tuple[object, ...]] = {
            coverage: (*flags, "--expert-coverage", coverage) for coverage in args.coverages.split(",")
        }
        if args.target:
            variants["target"] = ("--target-size", peers.stat().st_size)
        for variant, options in variants.items():
            ours = args.work / f"ours-{args.tokens}-{outtype}-{variant}.gguf"
            cost = made(
                ours, *CONVERT, args.model, "--outtype", outtype, "--outfile", ours, *common, *options
            )
            rows.append(row(args, outtype, f"ggufsmith, {variant}", ours, [cost]))
    print(table(["type", "made by", "MB", *FIGURES, "seconds", "peak MB"], rows))

    if args.imatrix:
        ours = args.work / f"ours-{args.tokens}.imatrix.gguf"
        command = (sys.executable, "-m", "ggufsmith", "calibrate", args.model, "--expert-coverage", "routed")
        made(ours, *command, *common, "-o", ours)
        differences = imatrix_differences(ours, imatrix)
        print(
            f"\nThe importance matrices differ by {statistics.median(differences):.2%} in the median of "
            f"{len(differences)} tensors, and by {max(differences):.2%} at most."
        )


if __name__ == "__main__":
    main()
