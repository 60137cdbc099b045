"""Calibrated files beside llama-quantize's with an importance matrix: divergence, time and memory.

    python tools/bench_calibration.py Q4_K_M Q4_K_S=q6_k --llama-cpp TREE --llama-bin BUILD/bin \
        --model FOLDER --calibration TEXT --texts TEXT... --work DIR

A case is a type, which both sides write. TYPE=ATTENTION is the peer's recipe with its attention in another
type, as publishers tune it, and TYPE= is its stock one; we then fit a size target to that file's bytes.
What is already in the work folder is reused and not timed again, so empty it after any change.
"""

import argparse
import re
import statistics
import subprocess
import sys
from pathlib import Path

from measuring import CONVERT, measure

from ggufsmith.base.wording import table

CONTEXT = 512
# Q4_0 is compared with every matrix in that one type.
PURE = ("--pure", "--token-embedding-type", "q8_0")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("cases", nargs="+", metavar="CASE")
    add("--llama-cpp", type=Path, required=True, help="a llama.cpp source tree")
    add("--llama-bin", type=Path, required=True, help="a natively built llama.cpp's programs")
    add("--model", type=Path, required=True, help="a checkpoint's folder")
    add("--calibration", type=Path, required=True, help="the text for the peer's importance matrix")
    add("--texts", type=Path, nargs="+", required=True, help="the texts to score on")
    add("--work", type=Path, required=True, help="a folder for files and logs")
    add("--tokens", type=int, default=16384, help="the peer's calibration tokens (default: %(default)s)")
    add("--same-tokens", action="store_true", help="we calibrate on those too, and not with --calibrate")
    add("--chunks", type=int, default=5, help="chunks of 512 tokens of each text (default: %(default)s)")
    add("--threads", type=int, default=2)
    return parser.parse_args()


def make(outputs: list[Path], *command: object) -> None:
    if not all(output.exists() for output in outputs):
        cost = measure([str(word) for word in command], outputs=outputs)
        spent = f"{cost.seconds:.0f} s, {cost.cpu_seconds:.0f} CPU-s, {cost.peak_bytes / 1e6:.0f} MB"
        print(f"{', '.join(output.name for output in outputs)}: {spent}", flush=True)


def peers_file(args: argparse.Namespace, case: str) -> Path:
    base, imatrix = args.work / "bf16.gguf", args.work / "imatrix.gguf"
    converter = (sys.executable, args.llama_cpp / "convert_hf_to_gguf.py", args.model, "--outtype", "bf16")
    make([base], *converter, "--outfile", base)
    gatherer = (args.llama_bin / "llama-imatrix", "-m", base, "-f", args.calibration, "-t", args.threads)
    chunks = ("-c", CONTEXT, "-b", CONTEXT, "--chunks", args.tokens // CONTEXT)
    make([imatrix], *gatherer, *chunks, "--no-ppl", "-o", imatrix)
    outtype, _, attention = case.partition("=")
    flags = ("--tensor-type", f"attn_(q|k|v|output)={attention}") if attention else ()
    output: Path = args.work / f"peer-{case.rstrip('=').replace('=', '-')}.gguf"
    quantizer = (args.llama_bin / "llama-quantize", "--imatrix", imatrix, *flags, *PURE * (case == "Q4_0"))
    make([output], *quantizer, base, output, outtype, args.threads)
    return output


def our_files(args: argparse.Namespace, peers: dict[str, Path]) -> dict[str, Path]:
    """All the types come from one command, and all the targets from another."""
    text = ("--calibration", args.calibration, "--calibration-tokens", args.tokens)
    command = (*CONVERT, args.model, *(text if args.same_tokens else ["--calibrate"]))
    command += ("--threads", args.threads)
    stem = "same" if args.same_tokens else "builtin"
    typed = {case: args.work / f"{stem}-{case.lower()}.gguf" for case in peers if "=" not in case}
    missing = [case for case, path in typed.items() if not path.exists()]
    for cases in ([case for case in missing if case != "Q4_0"], [case for case in missing if case == "Q4_0"]):
        flags = ("--outtype", ",".join(cases), "--outfile", args.work / f"{stem}-{{ftype}}.gguf")
        make([typed[case] for case in cases], *command, *flags, *PURE * ("Q4_0" in cases))
    sizes = {case: path.stat().st_size for case, path in peers.items() if "=" in case}
    words = {case: f"-{size / 1e6:.12g}mb" * (len(sizes) > 1) for case, size in sizes.items()}
    fitted = {case: args.work / f"{stem}-fit-iq2_m{word}.gguf" for case, word in words.items()}
    targets = ("--outtype", "iq2_m", "--target-size", ",".join(map(str, sizes.values())))
    make(list(fitted.values()), *command, *targets, "--outfile", args.work / f"{stem}-fit-{{ftype}}.gguf")
    return typed | fitted


def divergences(args: argparse.Namespace, file: Path, text: Path) -> tuple[float, float]:
    """The mean and the 99.9th percentile."""
    logits, log = args.work / f"{text.stem}.kld", file.with_name(f"{file.stem}.{text.stem}.log")
    program = [args.llama_bin / "llama-perplexity", "-c", CONTEXT, "-b", CONTEXT, "-t", args.threads]
    program += ["--kl-divergence-base", logits]
    make([logits], *program, "-m", args.work / "bf16.gguf", "-f", text, "--chunks", args.chunks)
    if not log.exists():
        command = [*map(str, program), "-m", str(file), "--kl-divergence"]
        log.write_bytes(subprocess.check_output(command, stderr=subprocess.STDOUT))
    said = log.read_text(encoding="utf-8", errors="replace")
    mean, tail = (float(re.findall(rf"{name} +KLD: +([\d.]+)", said)[-1]) for name in ("Mean", r"99\.9%"))
    return mean, tail


def main() -> None:
    args = parse_arguments()
    args.work.mkdir(parents=True, exist_ok=True)
    peers = {case: peers_file(args, case) for case in args.cases}
    rows = []
    for case, ours in our_files(args, peers).items():
        for maker, file in (("llama-quantize", peers[case]), ("ggufsmith", ours)):
            means, tails = zip(*(divergences(args, file, text) for text in args.texts), strict=True)
            figures = (*means, statistics.mean(means), statistics.mean(tails))
            rows.append(
                [case, maker, f"{file.stat().st_size / 1e6:.0f}", *(f"{each:.4f}" for each in figures)]
            )
    print(table(["case", "made by", "MB", *(text.stem for text in args.texts), "mean", "mean 99.9%"], rows))


if __name__ == "__main__":
    main()
