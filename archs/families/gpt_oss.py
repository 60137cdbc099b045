"""gpt-oss: attention sinks, and experts with biases whose gate and up rows alternate."""

from ggufsmith.archs import (
    Block,
    Builder,
    Mixture,
    Require,
    Rope,
    Router,
    View,
    Without,
    architecture,
    attention,
    cuts,
    decoder,
    embeddings_and_head,
    mixture,
    norms,
    put_experts,
    router,
    sliding_layers,
)

_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


@architecture(
    "gpt-oss",
    "GptOssForCausalLM",
    *decoder(
        vocab=201088,
        hidden=2880,
        ffn=2880,
        layers=36,
        heads=64,
        kv_heads=8,
        head_dim=64,
        context=131072,
        eps=1e-5,
    ),
    *mixture("num_local_experts", experts=128, used=4),
    *sliding_layers(window=128, period=2),
    Rope(base=150000.0, default_section=_YARN),
    Require("attention_bias", True, why="llama.cpp loads gpt-oss only with them"),
    Require("swiglu_limit", 7, why="llama.cpp always clamps the experts' activations at 7"),
    Require("swiglu_alpha", 1.702, why="llama.cpp always uses 1.702"),
    Without("hidden_act"),
    model_type="gpt_oss",
    hub_id="openai/gpt-oss-20b",
    router=Router(unsupported="its experts have biases and a clamped activation, not plain silu(gate) * up"),
    key_defaults={"attention.sliding_window_pattern": 2},
    inputs_first="experts",
)
def gpt_oss(h: Mixture, m: Builder) -> None:
    m.keys["expert_feed_forward_length"] = h.expert_ffn
    embeddings_and_head(h, m, repeat_head=True)
    for b in m.blocks("model.layers", h.layers):
        norms(h, b, attn_norm="input_layernorm", post_attention_norm="post_attention_layernorm")
        attention(h, b, bias=True, output_bias=True)
        b.put("attn_sinks", b.take("self_attn.sinks", h.heads), cuts.by_columns(cuts.heads(h.heads, 1)))
        router(h, b, "mlp.router.weight")
        b["ffn_gate_inp.bias"] = b.take("mlp.router.bias", h.experts)
        experts, rows = b.within("mlp.experts"), 2 * h.expert_ffn
        gate_up = _matrices(h, experts, "gate_up_proj", rows, h.hidden)
        down = _matrices(h, experts, "down_proj", h.hidden, h.expert_ffn)
        put_experts(h, b, gate_up.slice(1, 0, rows, 2), gate_up.slice(1, 1, rows, 2), down)
        biases = experts.take("gate_up_proj_bias", h.experts, rows)
        for first, name in enumerate(("ffn_gate_exps.bias", "ffn_up_exps.bias")):
            b.put(
                name, biases.slice(1, first, rows, 2), cuts.by_columns(cuts.channels(h.expert_ffn)), f32=True
            )
        b.put("ffn_down_exps.bias", experts.take("down_proj_bias", h.experts, h.hidden), f32=True)


def _matrices(h: Mixture, b: Block, name: str, rows: int, columns: int) -> View:
    """MXFP4 blocks run along the inputs, as ggml's do. Float weights are stored the other way round."""
    if b.has(f"{name}.mxfp4"):
        return b.take(f"{name}.mxfp4", h.experts, rows, columns)
    return b.take(name, h.experts, columns, rows).transposed()
