"""Random MoE layers, files of them written by gguf, and the layer computed from its specification."""

import gguf
import numpy as np

from ggufsmith.quant import codec, q8align
from ggufsmith.quant.engine.weights import Experts, ExpertWeights

TYPES = ("f16", "q8_0", "q4_0", "q8align")
PARTS = ("gate", "up", "down")


def random_stacks(experts=5, width=96, hidden=64, seed=0):
    """Blocks differ in size, so that a scale used for the wrong one shows."""
    random = np.random.default_rng(seed)

    def stack(rows, cols):
        sizes = random.uniform(0.3, 2, (experts, rows, -(-cols // 32))).repeat(32, -1)[..., :cols]
        return (random.standard_normal((experts, rows, cols)) * sizes / cols**0.5).astype(np.float32)

    return stack(width, hidden), stack(width, hidden), stack(hidden, width)


def pack_experts(values, type):
    if type != q8align.NAME:
        return ExpertWeights(type, values.shape, codec.pack(values, type))
    data, scales = q8align.pack(values)
    return ExpertWeights(type, values.shape, data.view(np.uint8), scales)


def random_experts(type, **sizes):
    return Experts(*(pack_experts(stack, type) for stack in random_stacks(**sizes)))


def random_call(experts, tokens, used=2, seed=1):
    """Early experts are favoured, so that one call has both crowded and quiet ones."""
    random = np.random.default_rng(seed)
    hidden = random.standard_normal((tokens, experts.hidden), np.float32)
    keys = random.standard_normal((tokens, experts.count)) + np.arange(experts.count) / 2
    ids = np.ascontiguousarray(keys.argsort(-1)[:, :used], np.int32)
    return hidden, ids, random.random((tokens, used), np.float32)


def q8align_by_index(matrix, *, activations=False):
    rows, cols = matrix.shape
    blocks = cols // 32
    values, scales = np.zeros(rows * cols, np.int8), np.zeros(rows * blocks * 2, np.float32)
    for r, b in np.ndindex(rows, blocks):
        m, h = (r // 2) * blocks + b, r % 2
        x = matrix[r, 32 * b : 32 * b + 32]
        d = np.abs(x).max() / np.float32(127)
        inverse = np.float32(1) / d if d else np.float32(0)
        for j in range(32):
            values[64 * m + 16 * (j // 8) + 8 * h + j % 8] = round(float(x[j] * inverse))
        for place in (2 * h, 2 * h + 1) if activations else (h, h + 2):
            scales[4 * m + place] = d
    return values.reshape(rows, cols), scales.reshape(rows, 2 * blocks)


def rounded(values, type):
    """f32 values after a round trip through a type, by gguf's reference or by the specification."""
    values = values.astype(np.float32)
    if type == "q8align":
        blocks = values.reshape(-1, 32)
        d = np.abs(blocks).max(-1, keepdims=True) / np.float32(127)
        return (np.rint(blocks * (1 / np.where(d, d, 1))) * d.astype(np.float64)).reshape(values.shape)
    kind = gguf.GGMLQuantizationType[type.upper()]
    return gguf.dequantize(gguf.quantize(values, kind), kind).astype(np.float64)


def specified_layer(stacks, type, hidden, ids, weights, down_type=None):
    types = (type, type, down_type or type)
    gate, up, down = (rounded(stack, each) for stack, each in zip(stacks, types, strict=True))
    x = rounded(hidden, type.replace("q4_0", "q8_0"))
    out = np.zeros(hidden.shape)
    for expert in np.unique(ids):
        tokens, slots = np.nonzero(ids == expert)
        g, u = x[tokens] @ gate[expert].T, x[tokens] @ up[expert].T
        inner = rounded(g * (1 + np.tanh(g / 2)) / 2 * u, types[2].replace("q4_0", "q8_0"))
        np.add.at(out, tokens, inner @ down[expert].T * weights[tokens, slots, None])
    return out


def write_gguf(path, type="q8_0", *, architecture="qwen3moe", layers=(0, 1), keys=(), tensors=(), **sizes):
    """`keys` and `tensors` add to or replace the usual ones, and None removes one."""
    stacks = random_stacks(**sizes)
    experts, width, hidden = stacks[0].shape
    usual = {"expert_count": experts, "expert_used_count": 2, "embedding_length": hidden}
    metadata = {
        **usual,
        "expert_feed_forward_length": width,
        **(q8align.METADATA if type == "q8align" else {}),
    }
    arrays = {}
    for layer in layers:
        for part, stack in zip(PARTS, stacks, strict=True):
            name = f"blk.{layer}.ffn_{part}_exps.weight"
            if type == "q8align":
                planes = zip(q8align.plane_names(name), q8align.pack(stack), strict=True)
                arrays |= {plane: (data, None) for plane, data in planes}
            else:
                kind = gguf.GGMLQuantizationType[type.upper()]
                arrays[name] = gguf.quantize(stack, kind), kind
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in {**metadata, **dict(keys)}.items():
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        elif value is not None:
            kind = {int: "UINT32", float: "FLOAT32", bool: "BOOL", str: "STRING"}[value.__class__]
            writer.add_key_value(
                key if "." in key else f"{architecture}.{key}", value, gguf.GGUFValueType[kind]
            )
    for name, (data, kind) in {
        **arrays,
        **{name: (data, None) for name, data in dict(tensors).items()},
    }.items():
        if data is not None:
            writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
