"""Routers and routed experts, in every layout that they are saved in."""

from ggufsmith.archs import cuts
from ggufsmith.archs.builder import Block
from ggufsmith.archs.parts.fields import Mixture
from ggufsmith.archs.view import View, concat, stack

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
NUMBERED_EXPERTS = ("w1", "w3", "w2")


def router(h: Mixture, b: Block, *names: str) -> None:
    b.put("ffn_gate_inp", b.take(names or "gate.weight", h.experts, h.hidden), f32=True)


def sparse_block(b: Block) -> Block:
    """The module that was published as `block_sparse_moe`, and that transformers 5 calls `mlp`."""
    return b.within("mlp" if b.has("mlp.gate.weight") else "block_sparse_moe")


def put_experts(h: Mixture, b: Block, gate: View, up: View, down: View, gate_up: View | None = None) -> None:
    """Adds stacked experts: gate and up are [experts, width, hidden], and down [experts, hidden, width]."""
    inner = cuts.channels(h.expert_ffn)
    if b.model.fuse_gate_up:
        fused = concat([gate, up], 1) if gate_up is None else gate_up
        b.put("ffn_gate_up_exps", fused, cuts.by_rows(inner, inner))
    else:
        b.put("ffn_gate_exps", gate, cuts.by_rows(inner))
        b.put("ffn_up_exps", up, cuts.by_rows(inner))
    b.put("ffn_down_exps", down, cuts.by_columns(inner))


def fused_experts(h: Mixture, b: Block, gate_up_name: str, down_name: str) -> None:
    """Experts that are stacked already, with each one's gate rows before its up rows."""
    gate_up = b.take(gate_up_name, h.experts, 2 * h.expert_ffn, h.hidden)
    gate, up = gate_up.split(1, h.expert_ffn, h.expert_ffn)
    put_experts(h, b, gate, up, b.take(down_name, h.experts, h.hidden, h.expert_ffn), gate_up)


def routed_experts(h: Mixture, b: Block, names: tuple[str, str, str] = PROJECTIONS) -> None:
    """The experts under a block's MoE module: fused by transformers 5, stacked by MLX, or per expert.

    `names` are those of an expert's gate, up and down, where each has its own tensors.
    """
    shapes = ((h.expert_ffn, h.hidden), (h.expert_ffn, h.hidden), (h.hidden, h.expert_ffn))
    for suffix in "", ".weight":
        fused = (f"experts.gate_up_proj{suffix}", f"experts.down_proj{suffix}")
        if any(map(b.has, fused)):
            return fused_experts(h, b, *fused)
    if any(b.has(f"switch_mlp.{name}.weight") for name in PROJECTIONS):
        gate, up, down = (
            b.take(f"switch_mlp.{name}.weight", h.experts, *shape)
            for name, shape in zip(PROJECTIONS, shapes, strict=True)
        )
    else:
        # Quantizers that part transformers 5's fused experts give them the usual names in every family.
        names = PROJECTIONS if b.has(f"experts.0.{PROJECTIONS[0]}.weight") else names
        gate, up, down = (
            stack([b.take(f"experts.{expert}.{name}.weight", *shape) for expert in range(h.experts)])
            for name, shape in zip(names, shapes, strict=True)
        )
    return put_experts(h, b, gate, up, down)
