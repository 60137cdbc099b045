"""Kimi's delta attention: linear attention that forgets at a rate of its own in each channel."""

from typing import Protocol

from ggufsmith.archs.builder import Block
from ggufsmith.archs.parts.arithmetic import negative_exp
from ggufsmith.archs.parts.fields import Decoder


class _Sizes(Decoder, Protocol):
    state: int
    kernel: int


def kimi_delta_attention(h: _Sizes, b: Block, *, decay_axes: bool = False) -> None:
    """With `decay_axes`, the heads' rates of decay are stored in four axes, and written in two."""
    b = b.within("self_attn")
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
    decay = (
        forget.take("A_log", 1, 1, h.heads, 1).reshape(h.heads, 1)
        if decay_axes
        else forget.take("A_log", h.heads)
    )
    b.put("ssm_a", negative_exp(decay), suffix="")
    b["ssm_dt.bias"] = forget.take("dt_bias", width)
    b["ssm_beta"] = b.take("b_proj.weight", h.heads, h.hidden)
    b["ssm_norm"] = b.take("o_norm.weight", h.state)
    b["attn_output"] = b.take("o_proj.weight", h.hidden, width)
