"""Scores our files beside llama-quantize's with llama-perplexity, and compares their tensor types.

    python tools/bench_quality.py --llama-bin BUILD/bin --model FOLDER --text TEXT --work DIR Q4_K_M IQ4_XS

What is already in the work folder is reused, so empty it after changing the code or the options.
"""

import argparse
import re
import subprocess
import sys
from pathlib import Path

import ggufsmith
from ggufsmith.cli.console import table
from ggufsmith.source.gguf_file import open_gguf

FIGURES = {
    "mean KLD": r"Mean +KLD: +([\d.]+ ± +[\d.]+)",
    "99.9% KLD": r"99\.9% +KLD: +([\d.]+)",
    "same top token, %": r"Same top p: +([\d.]+)",
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("outtypes", nargs="+", metavar="TYPE")
    parser.add_argument("--llama-bin", type=Path, required=True, help="a natively built llama.cpp's programs")
    parser.add_argument("--model", required=True, help="a checkpoint's folder or hub id")
    parser.add_argument("--text", type=Path, required=True, help="the text to score on")
    parser.add_argument("--work", type=Path, required=True, help="a folder for files and logs")
    parser.add_argument("--imatrix", type=Path, help="an importance matrix, for both sides")
    parser.add_argument("--chunks", type=int, default=16, help="chunks of 512 tokens (default: 16)")
    parser.add_argument("--threads", type=int, default=2)
    return parser.parse_args()


def run(args: argparse.Namespace, program: str, *arguments: object) -> str:
    command = [args.llama_bin / program, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace")
    if result.returncode:
        sys.exit(f"{program} failed:\n{result.stderr[-2000:]}")
    return result.stdout + result.stderr


def perplexity_log(args: argparse.Namespace, file: Path, *arguments: object) -> str:
    log = file.with_suffix(".log")
    if not log.exists():
        shared = ("-m", file, "-c", 512, "--chunks", args.chunks, "-t", args.threads, "--poll", 0)
        base = ("--kl-divergence-base", args.work / "base.kld")
        log.write_text(run(args, "llama-perplexity", *shared, *base, *arguments), encoding="utf-8")
    return log.read_text(encoding="utf-8", errors="replace")


def figures(args: argparse.Namespace, file: Path) -> list[str]:
    log = perplexity_log(args, file, "--kl-divergence")
    found = [" ".join(re.findall(pattern, log)[-1].split()) for pattern in FIGURES.values()]
    return [f"{file.stat().st_size / 1e6:.0f}", *found]


def types_of(file: Path) -> dict[str, str]:
    return {name: tensor.type for name, tensor in open_gguf(file).tensors.items()}


def main() -> None:
    args = parse_arguments()
    base = args.work / "base.gguf"
    if not base.exists():
        ggufsmith.convert(args.model, base, "bf16")
    perplexity_log(args, base, "-f", args.text)
    rows = []
    for outtype in args.outtypes:
        ours, peers = args.work / f"ours-{outtype}.gguf", args.work / f"peer-{outtype}.gguf"
        if not ours.exists():
            ggufsmith.convert(args.model, ours, outtype, imatrix=args.imatrix)
        if not peers.exists():
            flags = ("--imatrix", args.imatrix) if args.imatrix else ()
            run(args, "llama-quantize", *flags, base, peers, outtype, args.threads)
        same = "yes" if types_of(ours) == types_of(peers) else "NO"
        rows.append([outtype, "llama-quantize", *figures(args, peers), ""])
        rows.append([outtype, "ggufsmith", *figures(args, ours), same])
    print(table(["type", "made by", "MB", *FIGURES, "same types"], rows))


if __name__ == "__main__":
    main()
