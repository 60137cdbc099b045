"""Writes checkpoints of real models' shapes, filled with random bf16 weights, for the benchmarks."""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from ggufsmith.model.loading import declared_model

_SHARD_BYTES = 4_000_000_000
_POOL_ELEMENTS = 1 << 24
_FP8_BLOCK = 128

Entries = dict[str, tuple[str, tuple[int, ...]]]


def write_checkpoint(folder: Path, config: Mapping[str, Any], *, headers_only: bool = False) -> int:
    """Returns the weights' size. With `headers_only` they are holes, and the matrices are block FP8."""
    folder.mkdir(parents=True)
    declared = declared_model(config, None)
    entries: Entries = {
        leaf.name: ("BF16", leaf.shape) for view in declared.tensors.values() for leaf in view.leaves()
    }
    if headers_only:
        entries = _as_fp8(entries)
        config = {
            **config,
            "quantization_config": {"quant_method": "fp8", "weight_block_size": [_FP8_BLOCK] * 2},
        }
    (folder / "config.json").write_text(json.dumps(config))
    _write_tokenizer(folder, declared.hparams.vocab)
    weight_map = {}
    for index, shard in enumerate(_shards(entries)):
        name = f"model-{index:05d}.safetensors"
        _write_shard(folder / name, shard, headers_only)
        weight_map.update(dict.fromkeys(shard, name))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return sum(_size(*entry) for entry in entries.values())


def _size(dtype: str, shape: tuple[int, ...]) -> int:
    return math.prod(shape) * {"F8_E4M3": 1, "BF16": 2, "F32": 4}[dtype]


def _as_fp8(entries: Entries) -> Entries:
    quantized: Entries = {}
    for name, (dtype, shape) in entries.items():
        if "proj" in name and len(shape) == 2:
            quantized[f"{name}_scale_inv"] = ("F32", tuple(-(-extent // _FP8_BLOCK) for extent in shape))
            dtype = "F8_E4M3"
        quantized[name] = (dtype, shape)
    return quantized


def _shards(entries: Entries) -> Iterator[Entries]:
    """In the order of their names, as safetensors stores them, which is not the order of reading."""
    shard: Entries = {}
    size = 0
    for name in sorted(entries):
        shard[name] = entries[name]
        size += _size(*entries[name])
        if size >= _SHARD_BYTES:
            yield shard
            shard, size = {}, 0
    if shard:
        yield shard


def _write_shard(path: Path, entries: Entries, headers_only: bool) -> None:
    header = {}
    size = 0
    for name, (dtype, shape) in entries.items():
        header[name] = {
            "dtype": dtype,
            "shape": shape,
            "data_offsets": [size, size := size + _size(dtype, shape)],
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        if headers_only:
            file.truncate(file.tell() + size)
            return
        normal = np.random.default_rng(0).standard_normal(_POOL_ELEMENTS, np.float32) * np.float32(0.02)
        pool = (normal.view(np.uint32) >> 16).astype("<u2").tobytes()
        for start in range(0, size, len(pool)):
            file.write(pool[: size - start])


def _write_tokenizer(folder: Path, size: int) -> None:
    """A byte-level vocabulary with as many tokens and merges as the real one."""
    tokens = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = [(tokens[index // 256], tokens[index % 256]) for index in range(min(size - 256, 256 * 256))]
    tokens += map("".join, merges)
    longer = [(tokens[256 + index // 256], tokens[index % 256]) for index in range(size - len(tokens))]
    tokens += map("".join, longer)
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges + longer))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
