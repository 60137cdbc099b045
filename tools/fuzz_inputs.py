"""Seeds for fuzz_readers.py, and changes to them that keep JSON valid. Run as: READER FOLDER."""

import json
import math
import random
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ODD_VALUES: list[Any] = [None, True, False, 0, 1, -1, 2, 3, 7, 32, 33, 2**31, 2**32, 2**64, 10**9, 10**400]
ODD_VALUES += [
    0.0,
    0.5,
    -1.5,
    1e-46,
    1e39,
    1e308,
    math.inf,
    math.nan,
    "",
    "8",
    "\ud800",
    "\0",
    [],
    {},
    [[]],
    [0],
    [1, 1],
]
WIDTHS = {
    "F32": 4,
    "F16": 2,
    "BF16": 2,
    "F64": 8,
    "I32": 4,
    "I64": 8,
    "I8": 1,
    "U8": 1,
    "F8_E4M3": 1,
    "BOOL": 1,
}
ROPES = [
    {"rope_type": "linear", "factor": 2.0},
    {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "mscale_all_dim": 1.0},
    {
        "rope_type": "llama3",
        "factor": 8,
        "low_freq_factor": 1,
        "high_freq_factor": 4,
        "original_max_position_embeddings": 64,
    },
    {"rope_type": "longrope", "short_factor": [1.0] * 48, "long_factor": [2.0] * 48},
]

# A tensor's element type and shape, and perhaps its bytes.
Tensors = dict[str, tuple[Any, ...]]


def changed(value: Any, chance: random.Random) -> Any:
    """The value with one part removed, replaced or moved."""
    if isinstance(value, dict | list) and value and chance.random() < 0.93:
        keys: list[Any] = list(value) if isinstance(value, dict) else list(range(len(value)))
        key, action, copy = chance.choice(keys), chance.random(), value.copy()
        if action < 0.12:
            del copy[key]
        else:
            copy[key] = value[chance.choice(keys)] if action < 0.22 else changed(value[key], chance)
        return copy
    if type(value) is int and chance.random() < 0.5:
        return chance.choice([value + 1, value - 1, value * 2, value // 2, str(value)])
    if isinstance(value, str) and value in WIDTHS and chance.random() < 0.8:
        return chance.choice(list(WIDTHS))
    return chance.choice(ODD_VALUES)


def mutated_json(data: bytes, chance: random.Random) -> bytes:
    return json.dumps(changed(json.loads(data), chance)).encode()


def mutated_safetensors(data: bytes, chance: random.Random) -> bytes:
    """Half of the time the data is laid out anew, so that a changed shape gets past the header's checks."""
    start = 8 + int.from_bytes(data[:8], "little")
    header = changed(json.loads(data[8:start]), chance)
    if chance.random() < 0.5:
        return _framed(header) + data[start:]
    settings = header.pop("__metadata__", None)
    tensors = {
        name: (entry["dtype"], entry["shape"], data[start:][slice(*entry["data_offsets"])])
        for name, entry in header.items()
    }
    return _safetensors(settings, tensors)


def _framed(header: Any) -> bytes:
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text


def _safetensors(settings: Any, tensors: Tensors) -> bytes:
    header, body = {"__metadata__": settings}, b""
    for name, (dtype, shape, *content) in tensors.items():
        if not all(type(length) is int for length in shape) or not 0 <= math.prod(shape) < 1 << 14:
            raise ValueError("too large to lay out")
        size = math.prod(shape) * WIDTHS[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [len(body), len(body) + size]}
        body += b"".join(content)[:size].ljust(size, b"\0")
    return _framed(header) + body


def safetensors_seeds() -> Iterator[bytes]:
    def weight(method: str, settings: dict[str, Any], tensors: Tensors) -> bytes:
        return _safetensors(
            {"quant_method": method, **settings}, {f"a.{key}": part for key, part in tensors.items()}
        )

    yield _safetensors(
        None, {"a": ("F32", [2, 3]), "module.b": ("BF16", [4]), "c": ("F64", []), "d": ("F16", [0, 2])}
    )
    yield weight(
        "fp8", {"weight_block_size": [2, 4]}, {"w": ("F8_E4M3", [2, 3, 6]), "w_scale_inv": ("F32", [2, 2, 2])}
    )
    groups: Tensors = {"scales": ("F16", [1, 8]), "qzeros": ("I32", [1, 1])}
    gptq = {**groups, "qweight": ("I32", [4, 8]), "g_idx": ("I32", [32]), "bias": ("F16", [8])}
    yield weight("gptq", {"bits": 4, "group_size": 32, "desc_act": True, "dynamic": None}, gptq)
    yield weight(
        "awq", {"bits": 4, "group_size": 32, "version": "gemm"}, {**groups, "qweight": ("I32", [32, 1])}
    )
    yield weight("mxfp4", {}, {"w_blocks": ("U8", [2, 2, 1, 16]), "w_scales": ("U8", [2, 2, 1])})
    yield weight(
        "bitsandbytes", {}, {"weight": ("I8", [2, 4]), "SCB": ("F32", [2]), "weight_format": ("U8", [])}
    )
    state = json.dumps(
        {"shape": [3, 40], "blocksize": 64, "nested_blocksize": 256, "nested_offset": 0.5}
    ).encode()
    nf4: Tensors = {"w": ("U8", [60, 1]), "w.absmax": ("U8", [2]), "w.quant_map": ("F32", [16])}
    nf4 |= {"w.nested_absmax": ("F32", [1]), "w.nested_quant_map": ("F16", [256])}
    yield weight("bitsandbytes", {}, nf4 | {"w.quant_state.bitsandbytes__nf4": ("U8", [len(state)], state)})
    scheme = {"num_bits": 4, "group_size": 32, "symmetric": True, "block_structure": [2, 2], "actorder": None}
    packed: Tensors = {
        "w_packed": ("I32", [2, 8]),
        "w_scale": ("F16", [2, 2]),
        "w_zero_point": ("I32", [1, 2]),
    }
    for tensors in (
        packed | {"w_shape": ("I32", [2], b"\2\0\0\0\x40"), "w_g_idx": ("I32", [64])},
        {"w": ("I8", [4, 4]), "w_scale": ("F32", [2, 2]), "w_zero_point": ("I8", [2, 2])},
        {"w_packed": ("U8", [2, 16]), "w_scale": ("F8_E4M3", [2, 2]), "w_global_scale": ("F32", [1])},
        {"w_packed": ("U8", [2, 16]), "w_scale": ("U8", [2, 1])},
    ):
        yield weight(
            "compressed-tensors", {"format": "dense", "config_groups": {"g": {"weights": scheme}}}, tensors
        )


def gguf_seeds() -> Iterator[bytes]:
    import numpy as np

    from ggufsmith.gguf_io.header import alignment_of, encode_header, lay_out
    from ggufsmith.quant import formats, q8align

    def gguf(
        metadata: dict[str, Any], tensors: list[tuple[str, tuple[int, ...], str]], big: bool = False
    ) -> bytes:
        infos, size = lay_out(tensors, alignment_of(metadata))
        return bytes(encode_header(metadata, infos, big)) + bytes(size)

    keys = {
        "general.architecture": "llama",
        "n": 3,
        "x": 0.5,
        "b": True,
        "s": ["a", "é"],
        "v": np.arange(3, dtype="i4"),
    }
    for big in (False, True):
        yield gguf(keys, [("a", (2, 4), "f32"), ("b", (3,), "f16")], big)
    for name in formats.GGML_IDS:
        yield gguf({}, [("a", (1, formats.FORMATS[name].block), name)])
    split = {"split.no": np.uint16(0), "split.count": np.uint16(1), "split.tensors.count": np.int32(1)}
    yield gguf(split, [("a", (2,), "f32")])
    values, scales = q8align.plane_names("blk.0.ffn_up_exps.weight")
    yield gguf(dict(q8align.METADATA), [(values, (1, 2, 32), "i8"), (scales, (1, 2, 2), "f32")])


def config_seeds() -> Iterator[bytes]:
    """transformers' default for each family, with few layers and experts so that a try is quick."""
    from transformers import AutoConfig
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    from ggufsmith.archs import registry

    known = {name for name, _ in registry.supported()}
    for model_type, name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items():
        if name not in known:
            continue
        config = json.loads(AutoConfig.for_model(model_type).to_json_string(use_diff=False))
        for holder in (config, config.get("text_config") or {}):
            for key, value in holder.items():
                if re.search(
                    r"(num|n)_(hidden_layers|layers?|(local_|routed_)?experts)$", key
                ) and isinstance(value, int):
                    holder[key] = min(value, 4)
                elif key in ("num_experts_per_tok", "moe_k", "n_group", "topk_group") and isinstance(
                    value, int
                ):
                    holder[key] = min(value, 2)
                elif key.endswith("_types") and isinstance(value, list):
                    holder[key] = value[:4]
        config |= {"architectures": [name], "norm_topk_prob": model_type not in ("qwen2_moe", "olmoe")}
        yield json.dumps(config).encode()
        for rope in ROPES:
            yield json.dumps(
                config | {"rope_parameters": None, "rope_theta": 1e4, "rope_scaling": rope}
            ).encode()


if __name__ == "__main__":
    reader, folder = sys.argv[1], Path(sys.argv[2])
    seeds = list({"safetensors": safetensors_seeds, "gguf": gguf_seeds, "config": config_seeds}[reader]())
    folder.mkdir(parents=True)
    for number, seed in enumerate(seeds):
        (folder / f"seed-{number}").write_bytes(seed)
