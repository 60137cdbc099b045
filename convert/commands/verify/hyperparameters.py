"""Compares a file's `<architecture>.*` keys with its source's, as llama.cpp would understand them."""

import math
from collections.abc import Mapping
from typing import Any

from ggufsmith.archs import registry
from ggufsmith.base.context import Context
from ggufsmith.commands.verify.verdict import Check
from ggufsmith.gguf_io.header import MetaValue, type_name
from ggufsmith.gguf_io.header.values import brief, plain

# What llama.cpp takes an absent key for. Converters differ in which of these they spell out.
_DEFAULTS: dict[str, Any] = {
    "attention.causal": True,
    "attention.clamp_kqv": 0.0,
    "attention.max_alibi_bias": 0.0,
    "attention.scale": 0.0,
    "attention.sliding_window": 0,
    "attention.temperature_scale": 0.0,
    "attn_logit_softcapping": 0.0,
    "embedding_scale": 0.0,
    "expert_count": 0,
    "expert_group_count": 0,
    "expert_group_used_count": 0,
    "expert_shared_count": 0,
    "expert_shared_feed_forward_length": 0,
    "expert_used_count": 0,
    "expert_weights_norm": False,
    "expert_weights_scale": 0.0,
    "final_logit_softcapping": 0.0,
    "leading_dense_block_count": 0,
    "logit_scale": 0.0,
    "nextn_predict_layers": 0,
    "residual_scale": 0.0,
    "rope.freq_base": 10000.0,
    "rope.scaling.attn_factor": 1.0,
    "rope.scaling.factor": 1.0,
    "rope.scaling.finetuned": False,
    "rope.scaling.type": "linear",
    "rope.scaling.yarn_beta_fast": 32.0,
    "rope.scaling.yarn_beta_slow": 1.0,
    "rope.scaling.yarn_log_multiplier": 0.0,
}
# Under these keys, 0 means the same as 1.
_ZERO_IS_ONE = (
    "expert_group_count",
    "expert_group_used_count",
    "expert_weights_scale",
    "rope.scaling.factor",
)
# Two converters may reach a derived constant by different roundings.
_REAL_TOLERANCE = 1e-6


def check_hyperparameters(
    architecture: str, found: Mapping[str, MetaValue], expected: Mapping[str, MetaValue], ctx: Context
) -> Check:
    prefix = f"{architecture}."
    in_file, in_source = (_effective(metadata, prefix) for metadata in (found, expected))
    keys = [key for key in {**expected, **found} if key.startswith(prefix)]
    problems = []
    for key in keys:
        held, wanted = in_file.get(key.removeprefix(prefix)), in_source.get(key.removeprefix(prefix))
        if wanted is None:
            ctx.note(f"{key} = {brief(held)} was not checked: our conversion writes no such key.")
        elif not _same(held, wanted):
            stated = brief(plain(found[key])) if key in found else "missing"
            problems.append(f"{key} is {stated}, and the source implies {brief(wanted)}")
        elif key in found and key in expected and not _same_type(found[key], expected[key]):
            problems.append(f"{key} has the type {type_name(found[key])}, not {type_name(expected[key])}")
    return Check(
        name="hyper-parameters", summary=f"{len(keys)} keys of {architecture}", problems=tuple(problems)
    )


def _effective(metadata: Mapping[str, MetaValue], prefix: str) -> dict[str, Any]:
    stated = {
        key.removeprefix(prefix): plain(value) for key, value in metadata.items() if key.startswith(prefix)
    }
    family = next(registry.named(prefix.removesuffix(".")), None)
    keys = {**_DEFAULTS, **(family.key_defaults if family else {}), **stated}
    keys |= {key: 1 for key in _ZERO_IS_ONE if keys[key] == 0}
    width, heads = keys.get("embedding_length"), keys.get("attention.head_count")
    head_size = width // heads if isinstance(width, int) and isinstance(heads, int) and heads else None
    tokens = metadata.get("tokenizer.ggml.tokens")
    keys.setdefault("attention.head_count_kv", heads)
    keys.setdefault("attention.key_length", head_size)
    keys.setdefault("attention.value_length", head_size)
    keys.setdefault("rope.dimension_count", keys["attention.key_length"])
    keys.setdefault("rope.freq_base_swa", keys["rope.freq_base"])
    keys.setdefault("rope.scaling.original_context_length", keys.get("context_length"))
    keys.setdefault("vocab_size", len(tokens) if isinstance(tokens, list) else None)
    if keys["rope.scaling.type"] == "none":
        keys |= {"rope.scaling.type": "linear", "rope.scaling.factor": 1.0}
    return keys


def _same(held: Any, wanted: Any) -> bool:
    if isinstance(held, list) or isinstance(wanted, list):
        # One number stands for the same number in every layer.
        count = len(held if isinstance(held, list) else wanted)
        held, wanted = (value if isinstance(value, list) else [value] * count for value in (held, wanted))
        return len(held) == len(wanted) > 0 and all(map(_same, held, wanted))
    if isinstance(held, float) and isinstance(wanted, float):
        return math.isclose(held, wanted, rel_tol=_REAL_TOLERANCE)
    return bool(held == wanted)


def _same_type(held: MetaValue, wanted: MetaValue) -> bool:
    """llama.cpp insists on a scalar's type, and is lenient about an array's."""
    types = type_name(held), type_name(wanted)
    return types[0] == types[1] or any(name.endswith("[]") for name in types)
