"""The layers of Qwen3-Next and Qwen3.5: gated delta networks, with gated attention in every fourth."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from ggufsmith.archs import kinds
from ggufsmith.archs.builder import Block, Builder
from ggufsmith.archs.parts.arithmetic import negative_exp, plus_one
from ggufsmith.archs.parts.dense import Adjust, attention, norms, unchanged
from ggufsmith.archs.parts.fields import NO_ATTENTION_BIAS, Decoder
from ggufsmith.archs.parts.windows import Period
from ggufsmith.archs.settings import Field, Limit, Require, Rule
from ggufsmith.archs.view import View, concat


class DeltaNet(Decoder, Protocol):
    """What HYBRID_FIELDS add."""

    kernel: int
    state: int
    value_state: int
    key_heads: int
    value_heads: int
    period: int


def _head_fault(h: DeltaNet) -> str | None:
    if h.value_heads % h.key_heads:
        return f"{h.value_heads} linear value heads cannot be shared out among {h.key_heads} key heads"
    return None


def _size_fault(h: DeltaNet) -> str | None:
    if h.state != h.value_state:
        return "linear_key_head_dim and linear_value_head_dim differ, but llama.cpp has one size for both"
    return None


HYBRID_FIELDS = (
    Field("kernel", "linear_conv_kernel_dim", kinds.head_size, 4, gguf="ssm.conv_kernel"),
    Field("state", "linear_key_head_dim", kinds.head_size, 128, gguf="ssm.state_size"),
    Field("value_state", "linear_value_head_dim", kinds.head_size, 128, gguf="ssm.state_size"),
    Field("key_heads", "linear_num_key_heads", kinds.head_size, 16, gguf="ssm.group_count"),
    Field("value_heads", "linear_num_value_heads", kinds.head_size, 32, gguf="ssm.time_step_rank"),
    Period(
        other="linear_attention",
        default=4,
        gguf="full_attention_interval",
        listed="attention.recurrent_layers",
        spellings=("full_attention_interval",),
        always=True,
    ),
    NO_ATTENTION_BIAS,
    Require(
        "attn_output_gate", True, why="llama.cpp always gates the attention's output in this architecture"
    ),
    Require("output_gate_type", "swish", "silu", None, why="llama.cpp always gates linear attention by SiLU"),
    Rule("even linear heads", _head_fault),
    Limit("one state size", _size_fault),
)


def is_linear(h: DeltaNet, layer: int) -> bool:
    if layer < h.layers and (types := getattr(h, "irregular", None)):
        return bool(types[layer] == "linear_attention")
    return bool(layer < h.layers and (layer + 1) % h.period)


def _kernels_of_mlx(h: DeltaNet, m: Builder) -> bool:
    """MLX swaps the last two axes of the convolutions, and at the same time adds 1 to the norms."""
    swapped = (m.shape_of("model.layers.0.linear_attn.conv1d.weight") or ())[1:] == (h.kernel, 1)
    if not swapped and (m.saved_by_mlx or m.has("model.layers.0.mlp.switch_mlp.up_proj.weight")):
        m.refuse_mlx("adds 1 to the norms, but the convolutions do not show whether it has done so here")
    return swapped and (h.kernel > 1 or m.saved_by_mlx)


def hybrid_norm(h: DeltaNet, m: Builder) -> Adjust:
    """What makes llama.cpp's weight of a stored norm, which transformers applies as `1 + weight`."""
    m.changed_by_mlx = _kernels_of_mlx(h, m)
    if not m.changed_by_mlx and m.usage.stored_name("model.") == "language_model.model.":
        m.notes.append(
            "the tensors have MLX's names but not its convolutions, so the norms are read as usual. "
            "If MLX saved this model and the axes were swapped back, the file is wrong: convert MLX's save"
        )
    return unchanged if m.changed_by_mlx else plus_one


def hybrid_keys(h: DeltaNet, m: Builder) -> None:
    """Call it once `block_count` is final."""
    if getattr(h, "irregular", None):
        m.needs_newer_build.append("layer_types with no period")
    m.keys["ssm.inner_size"] = h.value_heads * h.state
    m.keys["attention.recurrent_layers"] = np.array([is_linear(h, n) for n in range(m.keys["block_count"])])


def hybrid_attention(h: DeltaNet, b: Block, linear: Callable[[DeltaNet, Block], None]) -> None:
    """A block's norms and its attention of either kind. Tensor parallelism leaves linear attention whole."""
    adjust = hybrid_norm(h, b.model)
    norms(h, b, adjust, attn_norm="input_layernorm", post_attention_norm="post_attention_layernorm")
    if is_linear(h, b.index):
        linear(h, b.within("linear_attn"))
    else:
        attention(h, b, qk_norm="head", adjust_norm=adjust, gated=True)


def _as_stored(view: View, axis: int) -> View:
    return view


def reorder_values(h: DeltaNet, view: View, order: Callable[[View, int], View]) -> View:
    """Reorders the values' rows in a matrix that has the queries' and keys' before them."""
    queries_and_keys, values = view.split(0, 2 * h.key_heads * h.state, h.value_heads * h.state)
    ordered = order(values, 0)
    return view if ordered is values else concat([queries_and_keys, ordered], 0)


def delta_recurrence(h: DeltaNet, b: Block, order: Callable[[View, int], View] = _as_stored) -> None:
    """All of a delta network but its input projections. `order` rearranges value heads along an axis."""
    channels = (2 * h.key_heads + h.value_heads) * h.state
    taps = (h.kernel, 1) if _kernels_of_mlx(h, b.model) else (1, h.kernel)
    kernels = b.take("conv1d.weight", channels, *taps).reshape(channels, h.kernel)
    b.put("ssm_conv1d", reorder_values(h, kernels, order), f32=True)
    b["ssm_dt.bias"] = order(b.take("dt_bias", h.value_heads), 0)
    b.put("ssm_a", negative_exp(order(b.take("A_log", h.value_heads), 0)), suffix="")
    b["ssm_norm"] = b.take("norm.weight", h.state)
    b["ssm_out"] = order(b.take("out_proj.weight", h.hidden, h.value_heads * h.state), 1)


def tiled_delta_net(h: DeltaNet, b: Block) -> None:
    """A delta network with a projection for each of its inputs, as in Qwen3.5."""

    def tiled(view: View, axis: int) -> View:
        """transformers groups value heads by key head, and llama.cpp cycles through the key heads."""
        if h.value_heads == h.key_heads:
            return view
        before, after = view.shape[:axis], view.shape[axis + 1 :]
        heads = view.reshape(*before, h.key_heads, h.value_heads // h.key_heads, -1, *after)
        axes = (*range(axis), axis + 1, axis, *range(axis + 2, len(heads.shape)))
        return heads.permute(*axes).reshape(*view.shape)

    qkv = b.take("in_proj_qkv.weight", (2 * h.key_heads + h.value_heads) * h.state, h.hidden)
    b["attn_qkv"] = reorder_values(h, qkv, tiled)
    b["attn_gate"] = tiled(b.take("in_proj_z.weight", h.value_heads * h.state, h.hidden), 0)
    b["ssm_beta"] = tiled(b.take("in_proj_b.weight", h.value_heads, h.hidden), 0)
    b["ssm_alpha"] = tiled(b.take("in_proj_a.weight", h.value_heads, h.hidden), 0)
    delta_recurrence(h, b, tiled)
