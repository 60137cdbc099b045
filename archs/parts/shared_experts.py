"""MoE layers that add a shared expert to the routed ones, in DeepSeek's way and in Qwen's."""

from typing import Any, Protocol

from ggufsmith.archs import kinds
from ggufsmith.archs.builder import Block, Builder
from ggufsmith.archs.config import ABSENT
from ggufsmith.archs.parts.dense import feed_forward
from ggufsmith.archs.parts.experts import routed_experts, router
from ggufsmith.archs.parts.fields import Mixture, mixture
from ggufsmith.archs.settings import Field, Limit, Require, Rule, Setting
from ggufsmith.archs.traits import SIGMOID


class DeepseekMixture(Mixture, Protocol):
    """What `deepseek_mixture` adds."""

    shared: int
    dense: int
    groups: int
    groups_used: int


class QwenMixture(Mixture, Protocol):
    """What `shared_width` adds."""

    shared_ffn: int


def _group_fault(h: DeepseekMixture) -> str | None:
    if h.groups_used > h.groups or h.experts % h.groups:
        return (
            f"{h.experts} experts cannot form {h.groups} groups (n_group) of which {h.groups_used} are used"
        )
    if h.groups_used < h.groups and h.experts // h.groups < max(2, h.experts_used / h.groups_used):
        return f"{h.groups} groups (n_group) of {h.experts} experts are too small to choose from"
    return None


def _no_shared_expert(h: DeepseekMixture) -> str | None:
    return (
        None
        if h.shared
        else "n_shared_experts is 0, but llama.cpp needs a shared expert in this architecture"
    )


def deepseek_mixture(
    *,
    experts: int,
    used: Any = ABSENT,
    width: int,
    shared: int,
    dense: int,
    scale: float,
    groups: tuple[int, int] = (1, 1),
) -> tuple[Setting, ...]:
    """Leading dense layers, then experts chosen by sigmoid from the best groups. `groups` is (all, used)."""
    return (
        *mixture("n_routed_experts", experts=experts, used=used, width=width),
        Field("shared", "n_shared_experts", kinds.size_or_zero, shared, gguf="expert_shared_count", null=0),
        Field(
            "dense",
            "first_k_dense_replace",
            kinds.size_or_zero,
            dense,
            gguf="leading_dense_block_count",
            from_file=lambda file: file.key("leading_dense_block_count", 0),
        ),
        Field(
            "routed_scale",
            "routed_scaling_factor",
            kinds.real,
            scale,
            gguf="expert_weights_scale",
            from_file=lambda file: file.key("expert_weights_scale") or 1.0,
        ),
        Field(
            "normalised",
            "norm_topk_prob",
            kinds.flag,
            True,
            gguf="expert_weights_norm",
            from_file=lambda file: file.key("expert_weights_norm", False),
        ),
        Field(
            "groups",
            "n_group",
            kinds.expert_count,
            groups[0],
            null=1,
            from_file=lambda f: f.key("expert_group_count") or 1,
        ),
        Field(
            "groups_used",
            "topk_group",
            kinds.expert_count,
            groups[1],
            null=1,
            from_file=lambda file: file.key("expert_group_used_count") or 1,
        ),
        Require("scoring_func", "sigmoid", why="this architecture routes by sigmoid in transformers"),
        Require("topk_method", "noaux_tc", why="this architecture chooses experts by their biased scores"),
        Require("moe_layer_freq", 1, why="llama.cpp has dense layers only at the start of this architecture"),
        Rule("groups fit", _group_fault),
        Limit("has shared expert", _no_shared_expert),
    )


def routing_keys(h: DeepseekMixture, m: Builder, gating: int = SIGMOID) -> None:
    # llama.cpp aborts if every group is used, which is the same as having none.
    grouped = gating == SIGMOID and h.groups_used < h.groups
    m.keys["expert_group_count"] = h.groups if grouped else 1
    m.keys["expert_group_used_count"] = h.groups_used if grouped else 1
    m.keys["expert_gating_func"] = gating


def deepseek_feed_forward(h: DeepseekMixture, b: Block, *, selection_bias: bool = True) -> None:
    if b.index < min(h.dense, h.layers):
        feed_forward(h, b)
        return
    moe = b.within("mlp")
    router(h, moe)
    if selection_bias:
        b["exp_probs_b.bias"] = moe.take("gate.e_score_correction_bias", h.experts)
    routed_experts(h, moe)
    if h.shared:
        feed_forward(h, moe, "shared_experts", width=h.expert_ffn * h.shared, tag="_shexp")


def shared_width(default: int) -> Field:
    return Field(
        "shared_ffn",
        "shared_expert_intermediate_size",
        kinds.size,
        default,
        gguf="expert_shared_feed_forward_length",
    )


def qwen_feed_forward(h: QwenMixture, b: Block) -> None:
    """Routed experts, and a shared one behind a gate of its own."""
    moe = b.within("mlp")
    router(h, moe)
    routed_experts(h, moe)
    b.put("ffn_gate_inp_shexp", moe.take("shared_expert_gate.weight", 1, h.hidden), f32=True)
    feed_forward(h, moe, "shared_expert", width=h.shared_ffn, tag="_shexp")
