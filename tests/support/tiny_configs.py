"""The config of each family's tiny model. Nothing that a converter must carry over is left at its default."""

from typing import NamedTuple

from support import tiny_successors


class Sizes(NamedTuple):
    hidden: int
    head: int
    ffn: int
    expert: int
    shared: int


NARROW = Sizes(hidden=128, head=32, ffn=320, expert=192, shared=224)
WIDE = Sizes(hidden=256, head=64, ffn=768, expert=512, shared=1024)
VOCAB, LAYERS, HEADS, KV_HEADS, EXPERTS, USED, CONTEXT = 352, 2, 8, 2, 12, 3, 512


HYPER = {"hc_mult": 4, "hc_eps": 1e-3, "hc_sinkhorn_iters": 3, "swiglu_limit": 1.2}
# For a family whose head transformers has only beside a vision tower.
LEAST_TOWER = {"depth": 1, "num_heads": 1} | dict.fromkeys(
    ("hidden_size", "out_hidden_size", "intermediate_size", "projection_intermediate_size"), 8
)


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


def shared_qwen_moe(s, **more):
    return qwen_moe(s, shared_expert_intermediate_size=s.shared, **more)


def deepseek_moe(s, **more):
    routing = {"n_routed_experts": EXPERTS, "num_experts_per_tok": USED, "routed_scaling_factor": 1.7}
    sizes = {"moe_intermediate_size": s.expert, "n_shared_experts": 2, "first_k_dense_replace": 1}
    return decoder(s, **{**routing, **sizes, "n_group": 3, "topk_group": 2, **more})


def latent(s, **more):
    ranks = {"q_lora_rank": s.shared, "kv_lora_rank": s.hidden * 2 if s == WIDE else 96}
    heads = {"qk_nope_head_dim": s.head, "qk_rope_head_dim": 16, "v_head_dim": 2 * s.head}
    # transformers fixes the epsilon of the latent norms.
    return deepseek_moe(s, **ranks, **heads, num_key_value_heads=HEADS, rms_norm_eps=1e-6, **more)


def indexed(s, top, **more):
    """With fewer heads, several tokens have a score of exactly 0, and either side may pick any of them."""
    return latent(s, index_n_heads=32, index_head_dim=64, index_topk=top, **more)


def glm5_next(s):
    linear = {"num_heads": HEADS, "head_dim": 32, "short_conv_kernel_size": 3, "gate_lower_bound": -3.0}
    layers = {"layer_types": ["linear_attention", "deepseek_sparse_attention"], "linear_attn_config": linear}
    config = indexed(s, 20, **layers, **HYPER, index_kpool=4, mlp_layer_types=["dense", "sparse"])
    del config["rope_theta"]
    return config | {"qk_rope_head_dim": 0, "rms_norm_eps": 3e-5, "vision_config": LEAST_TOWER}


def deepseek_v4(s):
    """The layers that compress 128 tokens into one need a longer text, and have a test of their own."""
    config = decoder(s, **HYPER, num_key_value_heads=1, head_dim=96, qk_rope_head_dim=16, sliding_window=12)
    del config["intermediate_size"]
    ranks = {"q_lora_rank": s.shared, "o_lora_rank": 3 * s.head, "o_groups": 2}
    routing = {"n_routed_experts": EXPERTS, "num_experts_per_tok": USED, "routed_scaling_factor": 1.7}
    layers = {"compress_ratios": [0, 4, 0], "num_hash_layers": 1, "moe_intermediate_size": s.expert}
    indexer = {"index_n_heads": 32, "index_head_dim": 64, "index_topk": 6}
    return (
        config | ranks | routing | layers | indexer | {"rope_scaling": yarn(), "compress_rope_theta": 9000.0}
    )


def llama4(s):
    layers = {"num_hidden_layers": 4, "interleave_moe_layer_step": 2, "no_rope_layers": []}
    config = wide_experts(s, **layers, head_dim=s.head, intermediate_size_mlp=s.ffn)
    return config | {"num_experts_per_tok": 1}


def hunyuan3(s):
    routing = {"router_scaling_factor": 1.7, "route_norm": True, "moe_router_use_sigmoid": True}
    return qwen_moe(
        s, **routing, head_dim=s.head, num_shared_experts=2, first_k_dense_replace=1, qk_norm=True
    )


def mimo(s):
    heads = {"head_dim": 48, "v_head_dim": s.head, "swa_num_key_value_heads": 2 * KV_HEADS}
    layers = {"hybrid_layer_pattern": [0, 1], "moe_layer_freq": [0, 1], "sliding_window_size": 24}
    routing = {"routed_scaling_factor": None, "n_shared_experts": None, "attention_value_scale": 0.6}
    # transformers overlooks the publisher's spelling of the bases.
    bases = {"full_attention": 3000.0, "sliding_attention": 700.0}
    rope = {"rope_type": "default", "partial_rotary_factor": 0.5}
    ropes = {kind: {**rope, "rope_theta": base} for kind, base in bases.items()}
    return deepseek_moe(s, **heads, **layers, **routing, swa_rope_theta=700.0, rope_parameters=ropes)


def hybrid(s):
    linear = {"linear_num_key_heads": 2, "linear_num_value_heads": 8, "linear_conv_kernel_dim": 3}
    sizes = {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "head_dim": s.head}
    return {**linear, **sizes, "full_attention_interval": 2, "partial_rotary_factor": 0.5}


def gemma(s, **more):
    return decoder(s, head_dim=s.head, query_pre_attn_scalar=s.head, sliding_window=24, **more)


def gpt2(s):
    sizes = {"n_embd": s.hidden, "n_inner": s.ffn, "n_head": HEADS, "n_layer": LAYERS, "n_positions": CONTEXT}
    return {**sizes, "vocab_size": VOCAB, "layer_norm_epsilon": 3e-5}


def yarn(**more):
    return {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": CONTEXT // 4, **more}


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
    "deepseek_v3": lambda s: latent(s, rope_scaling=yarn(mscale=0.8, mscale_all_dim=0.8)),
    "deepseek_v2": lambda s: latent(s, rope_scaling=yarn(mscale=0.707, mscale_all_dim=0.707)),
    "glm_moe_dsa": lambda s: latent(s, index_n_heads=4, index_head_dim=64, index_topk=256),
    "deepseek_v32": lambda s: indexed(s, 20, rope_scaling=yarn(mscale=0.8, mscale_all_dim=0.8)),
    "glm4_moe_lite": lambda s: latent(s, topk_method="noaux_tc", partial_rotary_factor=1.0),
    "glm5_next": glm5_next,
    "deepseek_v4": deepseek_v4,
    "llama4_text": llama4,
    "hy_v3": hunyuan3,
    "mimo_v2_flash": mimo,
    "seed_oss": lambda s: decoder(s, head_dim=s.head, attention_bias=True, attention_out_bias=False),
    "glm4_moe": lambda s: deepseek_moe(s, head_dim=s.head, attention_bias=True, use_qk_norm=True),
    "qwen3": lambda s: decoder(s, head_dim=s.head),
    "qwen2": decoder,
    "mixtral": lambda s: wide_experts(s, head_dim=s.head),
    "mistral": lambda s: decoder(s, head_dim=s.head),
    "ministral3": lambda s: decoder(
        s,
        head_dim=s.head,
        rope_scaling=yarn(
            original_max_position_embeddings=64,
            factor=8.0,
            mscale=1.0,
            mscale_all_dim=1.0,
            llama_4_scaling_beta=0.3,
        ),
    ),
    "qwen2_moe": shared_qwen_moe,
    "olmoe": lambda s: wide_experts(s, num_key_value_heads=HEADS),
    "gpt_oss": lambda s: wide_experts(
        s, head_dim=s.head, sliding_window=24, rope_scaling=yarn(truncate=True)
    ),
    "qwen3_next": lambda s: shared_qwen_moe(s, **hybrid(s)),
    "qwen3_5_text": lambda s: decoder(s, **hybrid(s)),
    "qwen3_5_moe_text": lambda s: shared_qwen_moe(s, **hybrid(s)),
    "ernie4_5_moe": lambda s: decoder(
        s, head_dim=s.head, moe_intermediate_size=s.expert, moe_num_experts=EXPERTS, moe_k=USED
    ),
    "hunyuan_v1_moe": lambda s: decoder(
        s,
        head_dim=s.head,
        intermediate_size=s.expert,
        num_experts=EXPERTS,
        moe_topk=[USED] * LAYERS,
        rope_scaling={"type": "dynamic", "alpha": 3.0, "factor": 1.0},
    ),
    "gemma2": lambda s: gemma(s, attn_logit_softcapping=4.0, final_logit_softcapping=2.0),
    "gemma3_text": lambda s: gemma(
        s,
        sliding_window_pattern=2,
        rope_local_base_freq=700.0,
        rope_scaling={"rope_type": "linear", "factor": 2.0},
    ),
    "phi3": lambda s: decoder(s, partial_rotary_factor=0.75),
    "granite": lambda s: decoder(s, **GRANITE),
    "olmo2": decoder,
    "glm4": lambda s: decoder(s, head_dim=s.head),
    "smollm3": lambda s: decoder(s, num_hidden_layers=5),
    "gpt2": gpt2,
    **tiny_successors.CONFIGS,
}
