"""Converts with this checkout and with an earlier release, in alternation: bytes, time and memory."""

import argparse
import hashlib
import statistics
import sys
import tempfile
from pathlib import Path

from measuring import Cost, measure, warm, weight_files


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", type=Path, help="the Python of an environment that has the release")
    parser.add_argument("models", type=Path, nargs="+", help="checkpoints' folders")
    parser.add_argument("--outtypes", default="q8_0,q4_0,q4_k_m")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scratch", type=Path, default=Path(), help="a folder on the disk to measure")
    args = parser.parse_args()

    for model in args.models:
        warm(weight_files(model))
        for outtype in args.outtypes.split(","):
            costs: list[list[Cost]] = [[], []]
            digests = set()
            for side, python in [*enumerate((args.python, sys.executable))] * args.rounds:
                with tempfile.TemporaryDirectory(dir=args.scratch) as folder:
                    output = Path(folder, "model.gguf")
                    command = (python, "-m", "ggufsmith", "convert", model, "--outtype", outtype)
                    costs[side].append(measure((*command, "--outfile", output), outputs=[output]))
                    with output.open("rb") as file:
                        digests.add(hashlib.file_digest(file, "sha256").digest())
            then, now = (statistics.median(cost.seconds for cost in side) for side in costs)
            growth = (max(c.peak_bytes for c in costs[1]) - max(c.peak_bytes for c in costs[0])) / 1e6
            print(
                f"{model.name} {outtype}: {'the same' if len(digests) == 1 else 'OTHER'} bytes, "
                f"{now:.2f} s against {then:.2f} s ({now / then - 1:+.0%}), memory {growth:+.0f} MB",
                flush=True,
            )


if __name__ == "__main__":
    main()
