"""Times `verify` against the conversion that it checks, and `inspect` against gguf's reader.

Usage: python tools/bench_verify.py MODEL_FOLDER [--types q4_0,q8_0] [--vocabulary ggml-vocab-qwen2.gguf]
"""

import argparse
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from measuring import CONVERT, Cost, measure, warm, weight_files

GGUFSMITH = (sys.executable, "-m", "ggufsmith")


def compare(
    title: str, ours: Callable[[], Cost], peer_name: str, peer: Callable[[], Cost], rounds: int
) -> None:
    """Runs the two in alternation, the peer first, and prints their medians."""
    peer_costs, our_costs = zip(*((peer(), ours()) for _ in range(rounds)), strict=True)
    seconds = [statistics.median(cost.seconds for cost in costs) for costs in (our_costs, peer_costs)]
    peaks = [max(cost.peak_bytes for cost in costs) / 1e6 for costs in (our_costs, peer_costs)]
    print(
        f"{title}: {seconds[0]:.2f} s, {peaks[0]:.0f} MB; {peer_name}: {seconds[1]:.2f} s, {peaks[1]:.0f} MB"
        f"; ratio {seconds[0] / seconds[1]:.2f}",
        flush=True,
    )


def bench_verify(model: Path, outtype: str, file: Path, rounds: int) -> None:
    def convert() -> Cost:
        file.unlink(missing_ok=True)
        return measure((*CONVERT, model, "--outtype", outtype, "--outfile", file))

    def verify() -> Cost:
        return measure((*GGUFSMITH, "verify", file, model))

    compare(f"verify {outtype}", verify, "conversion", convert, rounds)


def bench_inspect(file: Path, rounds: int) -> None:
    def reader() -> Cost:
        return measure((sys.executable, "-c", "import gguf, sys; gguf.GGUFReader(sys.argv[1])", file))

    compare(
        "inspect --json",
        lambda: measure((*GGUFSMITH, "inspect", file, "--json")),
        "gguf's reader",
        reader,
        rounds,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, nargs="?", help="a checkpoint's folder")
    parser.add_argument("--types", default="q4_0,q8_0,q4_k_m,q8align", help="output types, with commas")
    parser.add_argument("--vocabulary", type=Path, help="a GGUF file to inspect")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if not (args.model or args.vocabulary):
        parser.error("give a model, a vocabulary or both")
    if args.model:
        warm(weight_files(args.model))
        with tempfile.TemporaryDirectory() as folder:
            for outtype in args.types.split(","):
                bench_verify(args.model, outtype, Path(folder, "model.gguf"), args.rounds)
    if args.vocabulary:
        bench_inspect(args.vocabulary, args.rounds)


if __name__ == "__main__":
    main()
