"""Times `--remote` beside a plain download of the same model, and checks its bytes and its traffic."""

import argparse
import filecmp
import os
import statistics
import sys
import tempfile
from pathlib import Path

from measuring import CONVERT, measure, weight_files

DOWNLOAD = """
import sys, huggingface_hub
needed = ["model*.safetensors", "*.json", "*.txt", "*.md"]
huggingface_hub.snapshot_download(sys.argv[1], allow_patterns=needed)
"""
# The command, with the bytes of every HTTP response counted as the client receives them.
COUNTED_CONVERT = """
import atexit, pathlib, sys
from huggingface_hub.utils import get_session
from ggufsmith.cli.main import convert_hf_to_gguf
answers, count = [], pathlib.Path(sys.argv.pop(1))
get_session().event_hooks["response"].append(answers.append)
atexit.register(lambda: count.write_text(f"{sum(r.num_bytes_downloaded for r in answers)} {len(answers)}"))
sys.exit(convert_hf_to_gguf())
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("hub_id")
    parser.add_argument("--outtype", default="q4_0")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scratch", type=Path, default=Path(), help="a folder on the disk to measure")
    args = parser.parse_args()

    downloads, streams = [], []
    for _ in range(args.rounds):
        with tempfile.TemporaryDirectory(dir=args.scratch) as name:
            folder = Path(name).absolute()
            streamed, from_disk, count = folder / "streamed.gguf", folder / "disk.gguf", folder / "count"
            request = (args.hub_id, "--outtype", args.outtype, "--outfile")

            os.environ["HF_HUB_CACHE"] = str(folder / "small")
            streams.append(
                measure((sys.executable, "-c", COUNTED_CONVERT, count, *request, streamed, "--remote"))
            )

            os.environ["HF_HUB_CACHE"] = str(folder / "whole")
            downloads.append(measure((sys.executable, "-c", DOWNLOAD, args.hub_id)))
            (snapshot,) = folder.glob("whole/*/snapshots/*")
            size = sum(path.stat().st_size for path in weight_files(snapshot))
            measure((*CONVERT, *request, from_disk))
            if not filecmp.cmp(streamed, from_disk, shallow=False):
                sys.exit("The streamed file differs from the one made from disk.")
            fetched, requests = map(int, count.read_text().split())

    download, stream = (statistics.median(cost.seconds for cost in costs) for costs in (downloads, streams))
    print(f"{args.hub_id} to {args.outtype}, median of {args.rounds}: the same bytes as from disk")
    print(f"download alone  {download:6.1f} s  ({size / download / 1e6:.0f} MB/s, not synced)")
    print(f"--remote        {stream:6.1f} s  ({stream / download:.2f} times the download)")
    print(f"fetched {fetched / size:.3f} times the weights' {size / 1e6:.0f} MB in {requests} requests")
    print(f"peak memory {max(cost.peak_bytes for cost in streams) / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
