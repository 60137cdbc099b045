"""GLM-5 and 5.1: DeepSeek-V3's layers, with an indexer that picks the tokens to attend to."""

import numpy as np

from ggufsmith.archs import (
    APPENDED_MTP,
    ROUTING_KEYS,
    SIGMOID,
    AppendedMtp,
    Builder,
    DeepseekMixture,
    Field,
    Limit,
    Mla,
    Require,
    Rope,
    Router,
    Tokenizer,
    architecture,
    blocks_with_mtp,
    decoder,
    deepseek_feed_forward,
    deepseek_mixture,
    embeddings_and_head,
    kinds,
    mla_attention,
    mla_fields,
    mla_keys,
    norms,
    routing_keys,
)

_ALL_INDEXED = "llama.cpp build 9222 needs an indexer in every layer"


class GlmDsa(Mla, DeepseekMixture, AppendedMtp):
    q_rank: int
    index_heads: int
    index_dim: int
    index_top: int
    indexer_types: tuple[str, ...] | None
    indexer_pattern: tuple[str, ...] | None
    mlp_types: tuple[str, ...] | None


def _layer_fault(h: GlmDsa) -> str | None:
    if set(h.indexer_types or h.indexer_pattern or ()) - {"full", "F"}:
        return f"indexer_types has layers that share an indexer, but {_ALL_INDEXED}"
    if h.mlp_types and list(h.mlp_types) != ["dense" if n < h.dense else "sparse" for n in range(h.layers)]:
        return "mlp_layer_types must be first_k_dense_replace dense layers, then sparse ones, for llama.cpp"
    return None


@architecture(
    "glm-dsa",
    "GlmMoeDsaForCausalLM",
    *decoder(vocab=154880, hidden=6144, ffn=12288, layers=78, heads=64, context=202752, eps=1e-5),
    *mla_fields(q_rank=2048, nope=192, value=256),
    # llama.cpp does not read the log multiplier that YaRN needs with latent attention.
    Rope(scalings=()),
    *deepseek_mixture(experts=256, used=8, width=2048, shared=1, dense=3, scale=2.5),
    *APPENDED_MTP,
    Field("q_rank", "q_lora_rank", kinds.size, 2048, gguf="attention.q_lora_rank"),
    Field("index_heads", "index_n_heads", kinds.head_size, 32, gguf="attention.indexer.head_count"),
    Field("index_dim", "index_head_dim", kinds.head_size, 128, gguf="attention.indexer.key_length"),
    Field("index_top", "index_topk", kinds.length, 2048, gguf="attention.indexer.top_k"),
    Field("indexer_types", "indexer_types", kinds.list_of(kinds.text), None),
    Field(
        "indexer_pattern",
        "index_topk_pattern",
        lambda value: kinds.list_of(kinds.text)(list(value) if isinstance(value, str) else value),
        None,
    ),
    Field("mlp_types", "mlp_layer_types", kinds.list_of(kinds.text), None),
    Require("index_topk_freq", 1, 0, None, why=_ALL_INDEXED),
    Require("rope_interleave", True, why="transformers and llama.cpp both rotate adjacent pairs in GLM-5"),
    Limit("plain layers", _layer_fault),
    model_type="glm_moe_dsa",
    has_draft=True,
    hub_id="zai-org/GLM-5.1",
    router=Router(SIGMOID, normalize=False, keys=ROUTING_KEYS),
    key_defaults={"expert_gating_func": SIGMOID},
    tokenizer=Tokenizer(
        roles={"bos": "[gMASK]", "unk": "<|endoftext|>", "eot": "<|user|>", "eom": "<|observation|>"}
    ),
)
def glm_moe_dsa(h: GlmDsa, m: Builder) -> None:
    mla_keys(h, m)
    routing_keys(h, m)
    m.keys["attention.indexer.types"] = np.ones(h.layers, bool)
    if h.index_top < h.context:
        m.notes.append(
            f"llama.cpp build 9222 attends to all tokens, but this model picks {h.index_top} (index_topk): "
            f"the two agree only on texts of up to {h.index_top} tokens"
        )
    embeddings_and_head(h, m)
    for b in blocks_with_mtp(h, m):
        norms(h, b)
        mla_attention(h, b)
        indexer = b.within("self_attn.indexer")
        b["indexer.attn_q_b"] = indexer.take("wq_b.weight", h.index_heads * h.index_dim, h.q_rank)
        b["indexer.attn_k"] = indexer.take("wk.weight", h.index_dim, h.hidden)
        b["indexer.k_norm"] = indexer.take("k_norm.weight", h.index_dim)
        b["indexer.k_norm.bias"] = indexer.take("k_norm.bias", h.index_dim)
        b.put("indexer.proj", indexer.take("weights_proj.weight", h.index_heads, h.hidden), f32=True)
        deepseek_feed_forward(h, b)
