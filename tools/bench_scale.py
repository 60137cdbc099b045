"""Measures how time and memory grow with a model, on synthetic checkpoints of real shapes."""

import argparse
import hashlib
import multiprocessing
import random
import re
import shutil
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

from measuring import CONVERT, measure, warm, weight_files

import ggufsmith
from ggufsmith.base import system


def synthesize(folder: Path, name: str, changes: dict[str, Any], headers_only: bool) -> None:
    from synthetic import write_checkpoint

    from ggufsmith.commands.estimate import catalogue

    entry = catalogue.find(name)
    assert entry
    write_checkpoint(folder, {**entry.config, **changes}, headers_only=headers_only)


def checkpoint(scratch: Path, name: str, *, headers_only: bool = False, **changes: Any) -> Path:
    # In a process of its own: a child's peak memory starts from its parent's.
    folder = scratch / name
    writer = multiprocessing.Process(target=synthesize, args=(folder, name, changes, headers_only))
    writer.start()
    writer.join()
    return folder


def evict(paths: list[Path]) -> None:
    for path in paths:
        with path.open("rb") as file:
            system.sync(file.fileno())
            system.release_cache(file.fileno(), 0, 0)


def throughput(label: str, model: Path, scratch: Path, *, cached: bool) -> float:
    weights, output = weight_files(model), scratch / "model.gguf"
    size = sum(path.stat().st_size for path in weights)
    (warm if cached else evict)(weights)
    cost = measure((*CONVERT, model, "--outtype", "q4_0", "--outfile", output))
    output.unlink()
    rate = size / cost.seconds
    speed = f"{size / 1e9:.1f} GB in {cost.seconds:.1f} s, {rate / 1e6:.0f} MB/s"
    print(f"{label}: {speed}, in {cost.peak_bytes / 1e6:.0f} MB of memory")
    return rate


def dbrx(args: argparse.Namespace, scratch: Path) -> None:
    """One DBRX layer, with a small vocabulary so that the experts dominate, beside a real model."""
    layer = throughput(
        "one DBRX layer", checkpoint(scratch, "dbrx", n_layers=1, vocab_size=512), scratch, cached=True
    )
    print(
        f"{layer / throughput(args.model.name, args.model, scratch, cached=True):.2f} x the real model's rate"
    )


def growth(args: argparse.Namespace, scratch: Path) -> None:
    """Qwen3-30B-A3B beside a model a tenth its size, both read from the disk."""
    rates = []
    tenth = {"num_hidden_layers": args.layers // 2, "num_experts": 24, "vocab_size": 15_000}
    for label, changes in (("a tenth", tenth), (f"{args.layers} layers", {"num_hidden_layers": args.layers})):
        model = checkpoint(scratch, "qwen3-30b-a3b", **changes)
        rates.append(throughput(label, model, scratch, cached=False))
        shutil.rmtree(model)
    print(f"{rates[1] / rates[0]:.2f} x the small model's rate")


def headers(args: argparse.Namespace, scratch: Path) -> None:
    """Plans DeepSeek-V3 from FP8 headers of its real number and size."""
    model = checkpoint(scratch, "dsv3", headers_only=True)
    count = (model / "model.safetensors.index.json").read_text().count(".safetensors")
    cost = measure((*CONVERT, model, "--outtype", "q4_k_m", "--dry-run"))
    print(f"{count} tensors planned in {cost.seconds:.2f} s and {cost.peak_bytes / 1e6:.0f} MB")


def calibration(args: argparse.Namespace, scratch: Path) -> None:
    """What calibrating one layer of MiniMax-M2 takes, at the default number of tokens."""
    model = checkpoint(scratch, "minimax-m2", num_hidden_layers=1)
    output = ("--outtype", "q4_k_m", "--outfile", scratch / "model.gguf")
    cost = measure((*CONVERT, model, *output, "--calibrate"))
    tokens = ggufsmith.inspect(scratch / "model.gguf").metadata["ggufsmith.calibration.tokens"]
    print(
        f"one layer and the head, {tokens:,} tokens: {cost.seconds:.0f} s, {cost.cpu_seconds:.0f} CPU-s "
        f"and {cost.peak_bytes / 1e6:.0f} MB"
    )


def kills(args: argparse.Namespace, scratch: Path) -> None:
    """Kills a real conversion at seeded times, and counts the output that the next run has to write again."""
    output = scratch / "model.gguf"
    command = (*CONVERT, args.model, "--outtype", "q4_0", "--outfile", output)
    warm(weight_files(args.model))
    seconds = measure(command).seconds
    expected = digest(output)
    source_per_output = sum(path.stat().st_size for path in weight_files(args.model)) / output.stat().st_size
    seeded = random.Random(0)
    for _ in range(args.kills):
        output.unlink()
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
            time.sleep(seeded.uniform(0.2, 0.8) * seconds)
            process.kill()
        whole, written = output.exists(), filled_bytes(output.with_name("model.gguf.partial"))
        said = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        found = re.search(r"resumed after ([\d.]+) ([kMG]?)B", said)
        kept = float(found[1]) * 1000 ** " kMG".index(found[2] or " ") if found else 0
        print(
            f"killed with {written / 1e6:.0f} MB written, {'a' if whole else 'no'} file at the path; "
            f"{max(0, written - kept) * source_per_output / 1e6:.0f} MB of source read again; "
            f"{'same' if digest(output) == expected else 'OTHER'} bytes"
        )


def digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def filled_bytes(path: Path, piece: int = 1 << 16) -> int:
    if not path.exists():
        return 0
    with path.open("rb") as file:
        return sum(len(data) for data in iter(lambda: file.read(piece), b"") if data != bytes(len(data)))


def main() -> None:
    cases = {case.__name__: case for case in (dbrx, growth, headers, calibration, kills)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=cases)
    parser.add_argument("--model", type=Path, help="a real checkpoint's folder, for dbrx and kills")
    parser.add_argument("--layers", type=int, default=48, help="for growth; 48 needs 80 GB of disk")
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--scratch", type=Path, default=Path())
    args = parser.parse_args()
    if args.case in ("dbrx", "kills") and not args.model:
        parser.error(f"{args.case} needs --model")
    with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
        cases[args.case](args, Path(scratch))


if __name__ == "__main__":
    main()
