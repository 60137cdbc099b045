"""The settings that most decoders share. A family passes its own defaults, which are transformers'."""

from typing import Any, Protocol

from ggufsmith.archs import kinds
from ggufsmith.archs.config import ABSENT
from ggufsmith.archs.facts import FileFacts
from ggufsmith.archs.settings import Field, Limit, Require, Rule, Setting, has_tensor

HEAD_KEYS = ("attention.key_length", "attention.value_length")


class Decoder(Protocol):
    """The type of the `h` that `decoder` gives. A family with more fields lists them in a subclass."""

    layers: int
    context: int
    hidden: int
    ffn: int  # None in a family that has no dense layers
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    tied: bool


class Mixture(Decoder, Protocol):
    """What `mixture` adds."""

    experts: int
    experts_used: int
    expert_ffn: int


def vocabulary_rows(file: FileFacts) -> int:
    return file.shapes["token_embd.weight"][0]


def main_layers(file: FileFacts) -> Any:
    return file.key("block_count") - file.key("nextn_predict_layers", 0)


def tied_head(default: bool) -> Field:
    return Field(
        "tied",
        "tie_word_embeddings",
        kinds.flag,
        default,
        from_file=lambda f: "output.weight" not in f.shapes,
    )


def _uneven_heads(h: Decoder) -> str | None:
    if h.heads % h.kv_heads:
        return f"{h.heads} attention heads cannot be shared out among {h.kv_heads} key-value heads"
    return None


def _too_many_used(h: Mixture) -> str | None:
    return f"{h.experts_used} experts are used, of only {h.experts}" if h.experts_used > h.experts else None


def _head_width(h: Decoder) -> str | None:
    if h.heads * h.head_dim == h.hidden:
        return None
    return (
        f"{h.heads} heads (head_dim {h.head_dim}) do not add up to the hidden size {h.hidden}, "
        "which llama.cpp takes for granted in this architecture"
    )


EVEN_HEADS = Rule("even heads", _uneven_heads)
ENOUGH_EXPERTS = Rule("enough experts", _too_many_used)
HEADS_FILL_HIDDEN = Limit("heads fill hidden", _head_width)
CAUSAL = (
    Require("is_causal", True, None, why="llama.cpp runs this architecture with causal attention"),
    Require("use_bidirectional_attention", False, None, why="llama.cpp runs it with causal attention"),
    Require("per_layer_config", None, {}, why="llama.cpp gives all of its layers the same settings"),
)
TANH_GELU = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast", "gelu_python_tanh")
SILU = Require("hidden_act", "silu", "swish", why="llama.cpp always uses SiLU in this architecture")
ATTENTION_BIAS = Field("bias", "attention_bias", kinds.flag, False, from_file=has_tensor("attn_q.bias"))
NO_ATTENTION_BIAS = Require("attention_bias", False, None, why="llama.cpp has no place for these biases here")
MLP_BIAS = Field("mlp_bias", "mlp_bias", kinds.flag, False, from_file=has_tensor("ffn_up.bias"))
NO_MLP_BIAS = Require("mlp_bias", False, None, why="llama.cpp has no place for these biases here")


def decoder(
    *,
    vocab: Any = ABSENT,
    hidden: Any = ABSENT,
    ffn: Any = ABSENT,
    layers: Any = ABSENT,
    heads: Any = ABSENT,
    kv_heads: int | None = None,
    head_dim: int | None = None,
    context: Any = ABSENT,
    eps: Any = ABSENT,
    tied: bool = False,
    head_keys: bool = False,
) -> tuple[Setting, ...]:
    """The fields of a Llama-like decoder, under the names of the arguments, which are their defaults.

    The head size is written if the config gives it, if it has a default, or with `head_keys`.
    """

    def all_heads(h: Decoder) -> Any:
        return h.heads

    def even_share(h: Decoder) -> Any:
        return h.hidden // h.heads

    return (
        Field(
            "layers",
            "num_hidden_layers",
            kinds.layer_count,
            layers,
            gguf="block_count",
            from_file=main_layers,
        ),
        Field("context", "max_position_embeddings", kinds.length, context, gguf="context_length"),
        Field("hidden", "hidden_size", kinds.size, hidden, gguf="embedding_length"),
        Field("ffn", "intermediate_size", kinds.size, ffn, gguf="feed_forward_length"),
        Field("heads", "num_attention_heads", kinds.head_size, heads, gguf="attention.head_count"),
        Field(
            "kv_heads",
            "num_key_value_heads",
            kinds.head_size,
            kv_heads or all_heads,
            gguf="attention.head_count_kv",
            null=all_heads,
            from_file=lambda file: file.key("attention.head_count_kv", file.key("attention.head_count")),
        ),
        Field("stated_head_dim", "head_dim", kinds.head_size, None, gguf=HEAD_KEYS),
        Field(
            "head_dim",
            "head_dim",
            kinds.head_size,
            head_dim or even_share,
            gguf=HEAD_KEYS if head_keys or head_dim else (),
            null=even_share,
        ),
        Field("eps", "rms_norm_eps", kinds.real, eps, gguf="attention.layer_norm_rms_epsilon"),
        Field("vocab", "vocab_size", kinds.size, vocab, from_file=vocabulary_rows),
        tied_head(tied),
        EVEN_HEADS,
        SILU,
        *CAUSAL,
    )


def mixture(
    count_key: str, *, experts: Any = ABSENT, used: Any = ABSENT, width: int | None = None
) -> tuple[Setting, ...]:
    """Gives `h.experts`, `h.experts_used` and `h.expert_ffn`. `count_key` is the published spelling.

    `width` is the default of `moe_intermediate_size`. Without it, experts are `intermediate_size` wide.
    """
    counts = (count_key, "num_local_experts", "num_experts", "n_routed_experts")
    used_keys = ("num_experts_per_tok", "num_experts_per_token")
    return (
        Field("experts", counts, kinds.expert_count, experts, gguf="expert_count"),
        Field("experts_used", used_keys, kinds.expert_count, used, gguf="expert_used_count"),
        Field("expert_ffn", "moe_intermediate_size", kinds.size, width, gguf="expert_feed_forward_length")
        if width
        else Field("expert_ffn", "intermediate_size", kinds.size, lambda h: h.ffn),
        ENOUGH_EXPERTS,
    )


ALL_LAYERS_SPARSE = (
    Require("mlp_only_layers", [], None, why="llama.cpp has no dense layers in this architecture"),
    Require("decoder_sparse_step", 1, why="llama.cpp has no dense layers in this architecture"),
)
NEVER_NORMALISED = Require(
    "norm_topk_prob", False, None, why="llama.cpp never renormalises the chosen experts' weights here"
)


def always_normalised(*, default: bool) -> Require:
    why = "llama.cpp always renormalises the chosen experts' weights"
    return Require("norm_topk_prob", True, default=default, why=why)
