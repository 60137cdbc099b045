"""Times whole conversions beside llama.cpp's programs, in alternation."""

import argparse
import os
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from measuring import CONVERT, Command, Cost, measure, warm, weight_files

# llama.cpp's converter writes these itself. Any other type takes a bf16 file and llama-quantize.
ONE_STEP = ("f32", "f16", "bf16", "q8_0")


def projector_beside(output: Path) -> Path:
    return output.with_name(f"mmproj-{output.name}")


def peer_commands(args: argparse.Namespace, outtype: str, output: Path) -> list[Command]:
    converter = (sys.executable, args.llama_cpp / "convert_hf_to_gguf.py", args.model, "--outtype")
    if args.companions:
        projector = (*converter, outtype, "--mmproj", "--outfile", projector_beside(output))
        return [(*converter, outtype, "--outfile", output), projector]
    if outtype in ONE_STEP:
        return [(*converter, outtype, "--outfile", output)]
    between = output.with_name("bf16.gguf")
    threads = str(os.cpu_count())
    return [(*converter, "bf16", "--outfile", between), (args.quantize, between, output, outtype, threads)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a checkpoint's folder")
    parser.add_argument(
        "--llama-cpp", type=Path, help="a llama.cpp source tree; without it the peer is left out"
    )
    parser.add_argument("--quantize", default="llama-quantize", help="a natively built llama-quantize")
    parser.add_argument("--outtypes", default="q8_0,q4_0,q4_k_m")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scratch", type=Path, default=Path(), help="a folder on the disk to measure")
    parser.add_argument("--companions", action="store_true", help="write the projector too; no K-quants")
    args = parser.parse_args()

    weights, outtypes = weight_files(args.model), args.outtypes.split(",")
    costs: dict[tuple[str, str], list[Cost]] = defaultdict(list)
    sides = ("ggufsmith", *(["llama.cpp"] if args.llama_cpp else []))
    for side, outtype in [(side, outtype) for outtype in outtypes for side in sides] * args.rounds:
        warm(weights)
        with tempfile.TemporaryDirectory(dir=args.scratch) as name:
            output = Path(name, "model.gguf")
            outputs = [output, *[projector_beside(output)] * args.companions]
            if side == "llama.cpp":
                cost = measure(*peer_commands(args, outtype, output), outputs=outputs)
            else:
                flags = ("--outtype", outtype, "--outfile", output, *["--companions"] * args.companions)
                cost = measure((*CONVERT, args.model, *flags), outputs=outputs)
        costs[side, outtype].append(cost)
        print(f"{outtype:8}{side:10}{cost.seconds:8.2f} s{cost.peak_bytes / 1e6:7.0f} MB", flush=True)

    print(f"\nMedians of {args.rounds}:")
    for outtype in outtypes:
        seconds = {side: statistics.median(cost.seconds for cost in costs[side, outtype]) for side in sides}
        peak = {side: max(cost.peak_bytes for cost in costs[side, outtype]) / 1e6 for side in sides}
        ours = seconds["ggufsmith"]
        line = f"{outtype}: {ours:.2f} s and {peak['ggufsmith']:.0f} MB"
        if args.llama_cpp:
            peer = seconds["llama.cpp"]
            line += f"; llama.cpp {peer:.1f} s and {peak['llama.cpp']:.0f} MB, so {peer / ours:.1f} x as fast"
        print(line)


if __name__ == "__main__":
    main()
