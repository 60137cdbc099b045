"""Compares each encoder with ggml's, on one core and on the same rows of a real model.

    python tools/bench_encoders.py LIBGGML_BASE MODEL-bf16.gguf [--imatrix MODEL.imatrix.gguf]

Rows are taken from every matrix whose rows divide by 256. Speeds are in millions of weights a second of
processor time, the two encoders taking turns. "error" is our squared error over ggml's, weighted when there
is an importance matrix: first over all the rows, then for the tensor where we do worst. "gain" is the
projection of the decoded weights on the true ones, so below 1 they have shrunk.
"""

import argparse
import ctypes
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ggufsmith.base.scratch import Scratch
from ggufsmith.quant import codec, formats
from ggufsmith.source.gguf_file import open_gguf

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Sample:
    tensor: str
    rows: Floats
    importance: Floats | None


@dataclass
class Tally:
    seconds: float = 0.0
    error: float = 0.0
    product: float = 0.0
    energy: float = 0.0

    def add(self, sample: Sample, blocks: NDArray[np.uint8], type: str, seconds: float) -> float:
        decoded = codec.unpack(blocks, type)
        weights = np.ones(decoded.shape[1], np.float32) if sample.importance is None else sample.importance
        error = float(np.square(decoded - sample.rows).sum(axis=0) @ weights)
        self.seconds += seconds
        self.error += error
        self.product += float((decoded * sample.rows).sum(axis=0) @ weights)
        self.energy += float(np.square(sample.rows).sum(axis=0) @ weights)
        return error


class Ggml:
    def __init__(self, library: Path) -> None:
        self._quantize = ctypes.CDLL(str(library)).ggml_quantize_chunk
        pointer, count = ctypes.c_void_p, ctypes.c_int64
        self._quantize.argtypes = [ctypes.c_int, pointer, pointer, count, count, count, pointer]

    def pack_into(
        self, rows: Floats, blocks: NDArray[np.uint8], type: str, importance: Floats | None
    ) -> None:
        if importance is None and type in formats.CODEBOOK_TYPES:
            # ggml aborts without one for some of these types.
            importance = np.ones(rows.shape[1], np.float32)
        weights = None if importance is None else importance.ctypes.data
        self._quantize(
            formats.FORMATS[type].ggml_id, rows.ctypes.data, blocks.ctypes.data, 0, *rows.shape, weights
        )


def samples(model: Path, imatrix: Path | None, weights_a_tensor: int) -> Iterator[Sample]:
    random = np.random.default_rng(0)
    sums = open_gguf(imatrix).tensors if imatrix else {}
    for name, tensor in open_gguf(model).tensors.items():
        if len(tensor.shape) < 2 or tensor.shape[-1] % 256 or "ffn_gate_inp" in name:
            continue
        matrix = int(random.integers(math.prod(tensor.shape[:-2])))
        importance = None
        if imatrix:
            if f"{name}.in_sum2" not in sums:
                continue
            importance = sums[f"{name}.in_sum2"].read(matrix, matrix + 1, Scratch())[0].copy()
            importance /= max(importance.mean(), np.finfo(np.float32).tiny)
        count = min(tensor.shape[-2], max(1, weights_a_tensor // tensor.shape[-1]))
        start = matrix * tensor.shape[-2] + int(random.integers(tensor.shape[-2] - count + 1))
        yield Sample(name, codec.to_f32(tensor.read(start, start + count, Scratch())), importance)


def measure(ggml: Ggml, type: str, taken: list[Sample]) -> str:
    ours, theirs = Tally(), Tally()
    worst = (0.0, "")
    # Both sides build their tables on first use.
    for pack_into in (ggml.pack_into, codec.pack_into):
        pack_into(
            np.ones((1, 256), np.float32), np.empty((1, formats.row_bytes(type, 256)), np.uint8), type, None
        )
    for sample in taken:
        blocks = np.zeros((len(sample.rows), formats.row_bytes(type, sample.rows.shape[1])), np.uint8)
        errors = []
        for tally, pack_into in ((theirs, ggml.pack_into), (ours, codec.pack_into)):
            # Whoever went first would otherwise pay for bringing both arrays into the cache.
            sample.rows.sum()
            blocks.fill(0)
            start = time.thread_time()
            pack_into(sample.rows, blocks, type, sample.importance)
            errors.append(tally.add(sample, blocks, type, time.thread_time() - start))
        if errors[0]:
            worst = max(worst, (errors[1] / errors[0], sample.tensor))
    millions = sum(sample.rows.size for sample in taken) / 1e6
    return (
        f"{type:8}{millions / ours.seconds:7.0f}{millions / theirs.seconds:7.1f}"
        f"{theirs.seconds / ours.seconds:7.1f}"
        f"{ours.product / ours.energy:8.4f}{theirs.product / theirs.energy:8.4f}"
        f"{ours.error / theirs.error:8.3f}{worst[0]:7.3f} {worst[1]}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("library", type=Path, help="libggml-base, built natively")
    parser.add_argument("model", type=Path, help="a GGUF file in bf16, f16 or f32")
    parser.add_argument("--imatrix", type=Path, help="its importance matrix, in GGUF form")
    parser.add_argument("--types", nargs="+", default=formats.KERNEL_TYPES, choices=formats.KERNEL_TYPES)
    parser.add_argument("--weights", type=int, default=1 << 16, help="how many to take from each tensor")
    args = parser.parse_args()

    ggml = Ggml(args.library)
    taken = list(samples(args.model, args.imatrix, args.weights))
    if not taken:
        parser.error("the model has no matrix whose rows divide by 256")
    print(f"{len(taken)} tensors, {sum(sample.rows.size for sample in taken):,} weights, {codec.simd_path()}")
    print(f"{'type':8}{'ours':>7}{'ggml':>7}{'ratio':>7}{'gain':>8}{'ggml':>8}{'error':>8}{'worst':>7}")
    for type in args.types:
        print(measure(ggml, type, taken), flush=True)


if __name__ == "__main__":
    main()
