"""Kimi-Linear: Kimi's delta attention (KDA), with unrotated latent attention in some layers."""

from dataclasses import replace

import numpy as np

from ggufsmith.archs import (
    NUMBERED_EXPERTS,
    SIGMOID,
    Block,
    Builder,
    DeepseekMixture,
    DenseLayers,
    Field,
    Formula,
    LayerKinds,
    Limit,
    MixedLayers,
    Mla,
    Require,
    Router,
    Setting,
    Without,
    always_normalised,
    architecture,
    decoder,
    deepseek_mixture,
    embeddings_and_head,
    feed_forward,
    kinds,
    mla_attention,
    mla_fields,
    mla_keys,
    negative_exp,
    norms,
    routed_experts,
    router,
    routing_keys,
    sparse_block,
)

_LINEAR, _FULL = "linear_attention", "full_attention"
_PUBLISHED = {
    "context": ("model_max_length", "max_position_embeddings"),
    "experts": ("num_experts", "num_local_experts"),
    "shared": ("num_shared_experts", "n_shared_experts"),
    "groups": ("num_expert_group", "n_group"),
}


class KimiLinear(Mla, DeepseekMixture):
    layer_types: tuple[str, ...]
    attending: tuple[int, ...] | None
    kernel: int
    state: int
    linear_heads: int


def _respelled(*settings: Setting) -> list[Setting]:
    return [
        replace(one, spellings=_PUBLISHED[one.name])
        if isinstance(one, Field) and one.name in _PUBLISHED
        else one
        for one in settings
    ]


def _linear(name: str, published: str, key: str, default: int, gguf: str) -> Field:
    return Field(
        name, (f"linear_attn_config.{published}", key), kinds.head_size, default, gguf=gguf, restored_as=key
    )


def _numbered_from_one(h: KimiLinear) -> list[str]:
    full = h.attending or range(5, h.layers + 1, 4)
    return [_FULL if n + 1 in full else _LINEAR for n in range(h.layers)]


def _head_fault(h: KimiLinear) -> str | None:
    return None if h.linear_heads == h.heads else "llama.cpp needs as many linear heads as attention heads"


@architecture(
    "kimi-linear",
    "KimiLinearForCausalLM",
    _linear("linear_heads", "num_heads", "linear_num_heads", 32, "attention.head_count"),
    _linear("state", "head_dim", "linear_head_dim", 128, "kda.head_dim"),
    _linear("kernel", "short_conv_kernel_size", "linear_conv_kernel_dim", 4, "ssm.conv_kernel"),
    *_respelled(
        *decoder(vocab=163840, hidden=2304, ffn=9216, layers=27, heads=32, context=1048576, eps=1e-5),
        *deepseek_mixture(experts=256, used=8, width=1024, shared=1, dense=1, scale=2.446),
    ),
    *mla_fields(q_rank=1, nope=128, value=128),
    Formula("q_rank", lambda h: None),
    Require("q_lora_rank", None, why="llama.cpp does not read it in this architecture"),
    Without("rope"),
    Formula("rotary", lambda h: h.head_dim),
    Require("mla_use_nope", True, why="llama.cpp rotates nothing in this architecture"),
    Field("attending", "linear_attn_config.full_attn_layers", kinds.list_of(kinds.layer_count), None),
    LayerKinds(
        "layer_types",
        ("layer_types",),
        {_LINEAR: _LINEAR, "attention": _FULL},
        _numbered_from_one,
        lambda file, n: _LINEAR if f"blk.{n}.ssm_a" in file.shapes else _FULL,
    ),
    MixedLayers((_LINEAR, _FULL)),
    DenseLayers(1),
    Without("normalised"),
    always_normalised(default=True),
    Require("moe_renormalize", True, why="llama.cpp always renormalises the chosen experts' weights"),
    Require(
        "moe_router_activation_func", "sigmoid", why="this architecture routes by sigmoid in transformers"
    ),
    Limit("as many linear heads", _head_fault),
    model_type="kimi_linear",
    hub_id="moonshotai/Kimi-Linear-48B-A3B-Instruct",
    router=Router(SIGMOID, keys=("expert_gating_func", "expert_weights_scale")),
)
def kimi_linear(h: KimiLinear, m: Builder) -> None:
    mla_keys(h, m)
    routing_keys(h, m)
    m.keys["attention.head_count_kv"] = (np.array(h.layer_types) == _FULL).astype(np.int32)
    embeddings_and_head(h, m, repeat_head=True)
    for b in m.blocks("model.layers", h.layers):
        norms(h, b)
        if h.layer_types[b.index] == _FULL:
            mla_attention(h, b)
        else:
            _delta_attention(h, b.within("self_attn"))
        if b.index < h.dense:
            # transformers saves a dense layer under the experts' name.
            feed_forward(h, b, "block_sparse_moe" if b.has("block_sparse_moe.up_proj.weight") else "mlp")
        else:
            moe = sparse_block(b)
            router(h, moe)
            b["exp_probs_b.bias"] = moe.take("gate.e_score_correction_bias", h.experts)
            routed_experts(h, moe, NUMBERED_EXPERTS)
            feed_forward(h, moe, "shared_experts", width=h.expert_ffn * h.shared, tag="_shexp")


def _delta_attention(h: KimiLinear, b: Block) -> None:
    width = h.heads * h.state
    if b.has("conv1d.weight"):
        kernels = b.take("conv1d.weight", 3 * width, 1, h.kernel).split(0, width, width, width)
    else:
        kernels = [b.take(f"{letter}_conv1d.weight", width, 1, h.kernel) for letter in "qkv"]
    for letter, kernel in zip("qkv", kernels, strict=True):
        b[f"attn_{letter}"] = b.take(f"{letter}_proj.weight", width, h.hidden)
        b.put(f"ssm_conv1d_{letter}", kernel, f32=True)
    forget = b.within("forget_gate") if b.has("forget_gate.A_log") else b
    for letter, gate in ("f", forget), ("g", b):
        b[f"ssm_{letter}_a"] = gate.take(f"{letter}_a_proj.weight", h.state, h.hidden)
        b[f"ssm_{letter}_b"] = gate.take(f"{letter}_b_proj.weight", width, h.state)
    b.put("ssm_a", negative_exp(forget.take("A_log", 1, 1, h.heads, 1).reshape(h.heads, 1)), suffix="")
    b["ssm_dt.bias"] = forget.take("dt_bias", width)
    b["ssm_beta"] = b.take("b_proj.weight", h.heads, h.hidden)
    b["ssm_norm"] = b.take("o_norm.weight", h.state)
    b["attn_output"] = b.take("o_proj.weight", h.hidden, width)
