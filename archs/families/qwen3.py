"""Qwen3, dense."""

from ggufsmith.archs import (
    NO_ATTENTION_BIAS,
    Builder,
    Decoder,
    NoWindow,
    Rope,
    Tokenizer,
    architecture,
    attention,
    decoder,
    embeddings_and_head,
    feed_forward,
    norms,
)


@architecture(
    "qwen3",
    "Qwen3ForCausalLM",
    *decoder(
        vocab=151936,
        hidden=4096,
        ffn=22016,
        layers=32,
        heads=32,
        kv_heads=32,
        head_dim=128,
        context=32768,
        eps=1e-6,
    ),
    Rope(),
    NoWindow(default=4096, switched=True, first_layer=28, by_layer_types=True),
    NO_ATTENTION_BIAS,
    model_type="qwen3",
    hub_id="Qwen/Qwen3-8B",
    tokenizer=Tokenizer(implied_pre="qwen2"),
)
def qwen3(h: Decoder, m: Builder) -> None:
    embeddings_and_head(h, m)
    for b in m.blocks("model.layers", h.layers):
        norms(h, b)
        attention(h, b, qk_norm="head")
        feed_forward(h, b)
