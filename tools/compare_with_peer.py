"""Compares a GGUF of ours with the one that llama.cpp's tools made from the same checkpoint.

    python tools/compare_with_peer.py OURS.gguf PEER.gguf [--reference BF16.gguf]

Keys, types, values and tensor bytes must be equal, but for the differences listed below with their reasons.
The Q6_K head may differ if its squared error against --reference is no higher. Both files are read by the
gguf package, so none of our code takes part. Exits 1 on any other difference.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import gguf
import numpy as np

_HEADS = ("output.weight", "token_embd.weight")
_ROWS_AT_ONCE = 2048

OURS_ALONE = {
    "tokenizer.ggml.add_bos_token": "always written, so that the pre-tokenizer's default never decides",
    "tokenizer.ggml.eot_token_id": "carries a further stop token",
    "tokenizer.ggml.eom_token_id": "carries a further stop token",
}
# By key, our value and the peer's.
OTHER_VALUES = {
    ("tokenizer.ggml.pre", "gpt-2", "refact"): "refact splits digits, and this tokenizer.json does not",
}


def typed_values(reader: gguf.GGUFReader) -> dict[str, tuple[str, Any]]:
    return {
        key: ("/".join(kind.name for kind in field.types), field.contents())
        for key, field in reader.fields.items()
        if not key.startswith("GGUF.")
    }


def compare_metadata(ours: gguf.GGUFReader, peer: gguf.GGUFReader) -> int:
    """Prints each difference, and returns the number that have no listed reason."""
    mine, theirs = typed_values(ours), typed_values(peer)
    different = [key for key in mine | theirs if mine.get(key) != theirs.get(key)]
    unexplained = 0
    for key in different:
        reason = None
        if key not in theirs:
            reason = OURS_ALONE.get(key)
        elif key in mine and mine[key][0] == theirs[key][0] == "STRING":
            reason = OTHER_VALUES.get((key, mine[key][1], theirs[key][1]))
        unexplained += reason is None
        print(
            f"  {key}: ours {mine.get(key)!r:.100}, peer {theirs.get(key)!r:.100}: {reason or 'UNEXPLAINED'}"
        )
    print(f"metadata: {len(mine | theirs) - len(different)} keys equal, {len(different)} differ")
    return unexplained


def squared_error(tensor: gguf.ReaderTensor, reference: gguf.ReaderTensor) -> float:
    total = 0.0
    for start in range(0, len(tensor.data), _ROWS_AT_ONCE):
        decoded, exact = (
            gguf.quants.dequantize(each.data[start : start + _ROWS_AT_ONCE], each.tensor_type)
            for each in (tensor, reference)
        )
        total += float(np.square(decoded - exact).sum(dtype=np.float64))
    return total


def compare_tensors(ours: gguf.GGUFReader, peer: gguf.GGUFReader, reference: Path | None) -> int:
    mine, theirs = ({tensor.name: tensor for tensor in reader.tensors} for reader in (ours, peer))
    equal = unexplained = 0
    for name in mine | theirs:
        if name not in mine or name not in theirs:
            print(f"  {name}: only in {'ours' if name in mine else 'the peer'}")
            unexplained += 1
            continue
        pair = (mine[name], theirs[name])
        forms = [f"{tensor.tensor_type.name} {tensor.shape.tolist()}" for tensor in pair]
        if forms[0] != forms[1]:
            print(f"  {name}: ours {forms[0]}, peer {forms[1]}")
            unexplained += 1
        elif np.array_equal(pair[0].data.view(np.uint8), pair[1].data.view(np.uint8)):
            equal += 1
        elif name in _HEADS and pair[0].tensor_type == gguf.GGMLQuantizationType.Q6_K and reference:
            exact = next(tensor for tensor in gguf.GGUFReader(reference).tensors if tensor.name == name)
            error, peer_error = (squared_error(tensor, exact) for tensor in pair)
            print(f"  {name} (Q6_K): squared error {error:.6g}, peer {peer_error:.6g}")
            unexplained += not error <= peer_error
        else:
            print(f"  {name}: other bytes")
            unexplained += 1
    print(f"tensors: {equal} of {len(mine | theirs)} equal byte for byte")
    return unexplained


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("ours", type=Path)
    parser.add_argument("peer", type=Path)
    parser.add_argument("--reference", type=Path, help="the same model in bf16 or f32")
    args = parser.parse_args()
    ours, peer = gguf.GGUFReader(args.ours), gguf.GGUFReader(args.peer)
    unexplained = compare_metadata(ours, peer) + compare_tensors(ours, peer, args.reference)
    print(f"{unexplained} unexplained differences")
    return 1 if unexplained else 0


if __name__ == "__main__":
    sys.exit(main())
