"""Granite, dense and MoE: Llama with four multipliers."""

from collections.abc import Iterator

from ggufsmith.archs import (
    ALL_SCALINGS,
    ATTENTION_BIAS,
    MLP_BIAS,
    Block,
    Builder,
    Decoder,
    Field,
    Mixture,
    Rope,
    Router,
    Tokenizer,
    architecture,
    attention,
    decoder,
    embeddings_and_head,
    feed_forward,
    fused_experts,
    kinds,
    mixture,
    norms,
    routed_experts,
    router,
)

_TOKENIZER = Tokenizer(implied_pre="gpt-2", space_prefix_key=True)
_SETTINGS = (
    *decoder(vocab=32000, hidden=4096, ffn=11008, layers=32, heads=32, context=2048, eps=1e-6),
    Rope(scalings=ALL_SCALINGS, width_key=True),
    ATTENTION_BIAS,
    Field("attention_scale", "attention_multiplier", kinds.real, 1.0, gguf="attention.scale"),
    Field("embedding_scale", "embedding_multiplier", kinds.real, 1.0, gguf="embedding_scale"),
    Field("residual_scale", "residual_multiplier", kinds.real, 1.0, gguf="residual_scale"),
    Field("logit_scale", "logits_scaling", kinds.real, 1.0, gguf="logit_scale"),
)


class Granite(Decoder):
    bias: bool
    mlp_bias: bool


class GraniteMoe(Mixture):
    bias: bool


def _blocks_with_attention(h: Granite | GraniteMoe, m: Builder) -> Iterator[Block]:
    m.keys["vocab_size"] = h.vocab
    embeddings_and_head(h, m)
    for b in m.blocks("model.layers", h.layers):
        norms(h, b)
        attention(h, b, pairs=True, bias=h.bias, output_bias=h.bias)
        yield b


@architecture(
    "granite",
    "GraniteForCausalLM",
    *_SETTINGS,
    MLP_BIAS,
    model_type="granite",
    hub_id="ibm-granite/granite-3.3-2b-instruct",
    tokenizer=_TOKENIZER,
)
def granite(h: Granite, m: Builder) -> None:
    for b in _blocks_with_attention(h, m):
        feed_forward(h, b, bias=h.mlp_bias)


@architecture(
    "granitemoe",
    "GraniteMoeForCausalLM",
    *_SETTINGS,
    *mixture("num_local_experts", experts=8, used=2),
    model_type="granitemoe",
    hub_id="ibm-granite/granite-3.1-3b-a800m-instruct",
    router=Router(),
    tokenizer=_TOKENIZER,
    live_names={
        ".mlp.input_linear.weight": ".mlp.experts.gate_up_proj",
        ".mlp.output_linear.weight": ".mlp.experts.down_proj",
        ".mlp.router.layer.": ".mlp.router.",
    },
)
def granite_moe(h: GraniteMoe, m: Builder) -> None:
    for b in _blocks_with_attention(h, m):
        moe = b.within("block_sparse_moe")
        router(h, moe, "router.layer.weight", "router.weight")
        if moe.has("input_linear.weight", published=True) or moe.has("output_linear.weight"):
            fused_experts(h, moe, "input_linear.weight", "output_linear.weight")
        else:
            routed_experts(h, moe)
