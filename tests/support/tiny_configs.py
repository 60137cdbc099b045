"""The config of each family's tiny model. Nothing that a converter must carry over is left at its default."""

from typing import NamedTuple


class Sizes(NamedTuple):
    hidden: int
    head: int
    ffn: int
    expert: int
    shared: int


NARROW = Sizes(hidden=128, head=32, ffn=320, expert=192, shared=224)
WIDE = Sizes(hidden=256, head=64, ffn=768, expert=512, shared=1024)
VOCAB, LAYERS, HEADS, KV_HEADS, EXPERTS, USED, CONTEXT = 352, 2, 8, 2, 12, 3, 512


def decoder(s, **more):
    return {
        "vocab_size": VOCAB,
        "hidden_size": s.hidden,
        "intermediate_size": s.ffn,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "max_position_embeddings": CONTEXT,
        "rms_norm_eps": 3e-5,
        "rope_theta": 3000.0,
        **more,
    }


def wide_experts(s, **more):
    """For families whose experts are `intermediate_size` wide."""
    return decoder(s, intermediate_size=s.expert, num_local_experts=EXPERTS, num_experts_per_tok=USED, **more)


def qwen_moe(s, **more):
    return decoder(s, moe_intermediate_size=s.expert, num_experts=EXPERTS, num_experts_per_tok=USED, **more)


def dbrx(s):
    return {
        "vocab_size": VOCAB,
        "d_model": s.hidden,
        "n_heads": HEADS,
        "n_layers": LAYERS,
        "max_seq_len": CONTEXT,
        "attn_config": {"kv_n_heads": KV_HEADS, "clip_qkv": 1.5, "rope_theta": 3000.0},
        "ffn_config": {"ffn_hidden_size": s.expert, "moe_num_experts": EXPERTS, "moe_top_k": USED},
    }


GRANITE = {
    "attention_multiplier": 0.15,
    "embedding_multiplier": 1.5,
    "residual_multiplier": 0.7,
    "logits_scaling": 3.0,
    "tie_word_embeddings": True,
}

CONFIGS = {
    "dbrx": dbrx,
    "qwen3_moe": lambda s: qwen_moe(s, head_dim=s.head, norm_topk_prob=True),
    "minimax_m2": lambda s: wide_experts(s, head_dim=s.head, rotary_dim=s.head // 2),
    "granitemoe": lambda s: wide_experts(s, **GRANITE),
    "llama": lambda s: decoder(s, head_dim=s.head),
    "granite": lambda s: decoder(s, **GRANITE),
}
