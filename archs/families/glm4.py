"""GLM-4 (0414), dense."""

from dataclasses import replace

from ggufsmith.archs.builder import Builder
from ggufsmith.archs.config import Hparams
from ggufsmith.archs.declaration import architecture
from ggufsmith.archs.parts.dense import attention, embeddings_and_head, fused_feed_forward, norms
from ggufsmith.archs.parts.fields import ATTENTION_BIAS, decoder
from ggufsmith.archs.rope import Rope
from ggufsmith.archs.traits import GLM_ROLES, Tokenizer


@architecture(
    "glm4",
    "Glm4ForCausalLM",
    *decoder(
        vocab=151552,
        hidden=4096,
        ffn=13696,
        layers=40,
        heads=32,
        kv_heads=2,
        head_dim=128,
        context=131072,
        eps=1.5625e-7,
    ),
    Rope(partial=0.5, width_key=True),
    replace(ATTENTION_BIAS, default=True),
    model_type="glm4",
    hub_id="zai-org/GLM-4-9B-0414",
    tokenizer=Tokenizer(roles={"bos": "<|endoftext|>", **GLM_ROLES}),
)
def glm4(h: Hparams, m: Builder) -> None:
    embeddings_and_head(h, m)
    for b in m.blocks("model.layers", h.layers):
        norms(h, b)
        norms(h, b, post_attention_norm="post_self_attn_layernorm", post_ffw_norm="post_mlp_layernorm")
        attention(h, b, bias=h.bias)
        fused_feed_forward(h, b)
