"""OLMoE."""

from ggufsmith.archs.builder import Builder
from ggufsmith.archs.config import Hparams
from ggufsmith.archs.declaration import architecture
from ggufsmith.archs.parts.dense import attention, embeddings_and_head, norms
from ggufsmith.archs.parts.experts import routed_experts, router
from ggufsmith.archs.parts.fields import (
    HEADS_FILL_HIDDEN,
    NEVER_NORMALISED,
    NO_ATTENTION_BIAS,
    decoder,
    mixture,
)
from ggufsmith.archs.rope import Rope
from ggufsmith.archs.settings import Require, Rule
from ggufsmith.archs.traits import Router, Tokenizer


def _grouped_heads(h: Hparams) -> str | None:
    if h.kv_heads != h.heads:
        return f"num_key_value_heads is {h.kv_heads}, but llama.cpp loads OLMoE only with one for every head"
    return None


@architecture(
    "olmoe",
    "OlmoeForCausalLM",
    *decoder(vocab=50304, hidden=2048, ffn=2048, layers=16, heads=16, context=4096, eps=1e-5),
    *mixture("num_experts", experts=64, used=8),
    Rope(),
    Require("clip_qkv", None, why="llama.cpp does not clamp queries, keys and values in OLMoE"),
    Rule("ungrouped heads", _grouped_heads, engine=True),
    NEVER_NORMALISED,
    NO_ATTENTION_BIAS,
    HEADS_FILL_HIDDEN,
    model_type="olmoe",
    hub_id="allenai/OLMoE-1B-7B-0924",
    router=Router(normalize=False),
    tokenizer=Tokenizer(pre="olmo"),
)
def olmoe(h: Hparams, m: Builder) -> None:
    embeddings_and_head(h, m, engine_ties=False)
    for b in m.blocks("model.layers", h.layers):
        norms(h, b)
        attention(h, b, qk_norm="all heads")
        router(h, b.within("mlp"))
        routed_experts(h, b.within("mlp"))
