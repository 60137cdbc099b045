"""Mistral and Mixtral, which llama.cpp runs as Llama."""

from typing import Any

from ggufsmith.archs.builder import Builder
from ggufsmith.archs.config import Hparams
from ggufsmith.archs.declaration import architecture
from ggufsmith.archs.parts.dense import attention, embeddings_and_head, feed_forward, norms
from ggufsmith.archs.parts.experts import NUMBERED, routed_experts, router, sparse_block
from ggufsmith.archs.parts.fields import decoder, mixture
from ggufsmith.archs.parts.windows import NoWindow
from ggufsmith.archs.rope import WITH_FACTORS, Rope
from ggufsmith.archs.traits import Router, Tokenizer

_SIZES: dict[str, Any] = {
    "vocab": 32000,
    "hidden": 4096,
    "ffn": 14336,
    "layers": 32,
    "heads": 32,
    "kv_heads": 8,
    "context": 131072,
}


@architecture(
    "llama",
    "MistralForCausalLM",
    *decoder(**_SIZES, eps=1e-6, head_keys=True),
    Rope(scalings=WITH_FACTORS, width_key=True),
    NoWindow(default=4096),
    model_type="mistral",
    hub_id="mistralai/Mistral-7B-Instruct-v0.3",
    tokenizer=Tokenizer(space_prefix_key=True),
)
def mistral(h: Hparams, m: Builder) -> None:
    m.keys["vocab_size"] = h.vocab
    embeddings_and_head(h, m)
    for b in m.blocks("model.layers", h.layers):
        norms(h, b)
        attention(h, b, pairs=True)
        feed_forward(h, b)


@architecture(
    "llama",
    "MixtralForCausalLM",
    *decoder(**_SIZES, eps=1e-5),
    *mixture("num_local_experts", experts=8, used=2),
    Rope(base=1e6, scalings=WITH_FACTORS, width_key=True),
    NoWindow(),
    model_type="mixtral",
    hub_id="mistralai/Mixtral-8x7B-Instruct-v0.1",
    router=Router(),
    tokenizer=Tokenizer(space_prefix_key=True),
)
def mixtral(h: Hparams, m: Builder) -> None:
    m.keys["vocab_size"] = h.vocab
    embeddings_and_head(h, m)
    for b in m.blocks("model.layers", h.layers):
        norms(h, b)
        attention(h, b, pairs=True)
        router(h, sparse_block(b))
        routed_experts(h, sparse_block(b), NUMBERED)
