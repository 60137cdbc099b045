"""Architectures as declarations. A plug-in may rely on the names in `__all__`, and on no others.

The built-in families use only these too.
"""

from ggufsmith.archs import cuts, kinds
from ggufsmith.archs.builder import Block, Builder
from ggufsmith.archs.config import Config, Hparams
from ggufsmith.archs.declaration import Architecture, architecture
from ggufsmith.archs.facts import FileFacts
from ggufsmith.archs.parts.arithmetic import negative_exp, plus_one, times
from ggufsmith.archs.parts.delta_net import (
    HYBRID_FIELDS,
    DeltaNet,
    delta_recurrence,
    hybrid_attention,
    hybrid_keys,
    hybrid_norm,
    reorder_values,
    tiled_delta_net,
)
from ggufsmith.archs.parts.dense import (
    attention,
    embeddings_and_head,
    feed_forward,
    fused_attention,
    fused_feed_forward,
    norms,
    projection,
    projection_back,
)
from ggufsmith.archs.parts.embedding import classifier, encoder, label_count
from ggufsmith.archs.parts.experts import (
    NUMBERED_EXPERTS,
    fused_experts,
    put_experts,
    routed_experts,
    router,
    sparse_block,
)
from ggufsmith.archs.parts.fields import (
    ALL_LAYERS_SPARSE,
    ATTENTION_BIAS,
    CAUSAL,
    ENOUGH_EXPERTS,
    EVEN_HEADS,
    HEADS_FILL_HIDDEN,
    MLP_BIAS,
    NEVER_NORMALISED,
    NO_ATTENTION_BIAS,
    NO_MLP_BIAS,
    TANH_GELU,
    Decoder,
    Mixture,
    always_normalised,
    decoder,
    mixture,
    tied_head,
    vocabulary_rows,
)
from ggufsmith.archs.parts.hybrids import MixedLayers
from ggufsmith.archs.parts.hyper_connections import HYPER_FIELDS, hyper_connections
from ggufsmith.archs.parts.indexer import Indexed, indexer, indexer_fields
from ggufsmith.archs.parts.kimi_delta import kimi_delta_attention
from ggufsmith.archs.parts.layer_kinds import DenseLayers, LayerKinds
from ggufsmith.archs.parts.mamba import Mamba, mamba_fields, mamba_mixer
from ggufsmith.archs.parts.mla import Mla, mla_attention, mla_fields, mla_keys
from ggufsmith.archs.parts.mtp import (
    APPENDED_MTP,
    UNUSED_MTP,
    UNWANTED_MTP,
    AppendedMtp,
    Mtp,
    add_mtp_blocks,
    blocks_with_mtp,
    count_mtp_layers,
    mtp_count,
)
from ggufsmith.archs.parts.multimodal_rope import MultimodalRope
from ggufsmith.archs.parts.ngrams import NGRAM_FIELDS, Ngrams, ngram_embedding
from ggufsmith.archs.parts.shared_experts import (
    DeepseekMixture,
    QwenMixture,
    deepseek_feed_forward,
    deepseek_mixture,
    qwen_feed_forward,
    routing_keys,
    shared_width,
)
from ggufsmith.archs.parts.windows import NoWindow, sliding_layers
from ggufsmith.archs.rope import ALL_SCALINGS, Rope
from ggufsmith.archs.rope_scaling import LinearScaling, LongRope
from ggufsmith.archs.settings import Field, Formula, Limit, Require, Rule, Setting, Without, has_tensor
from ggufsmith.archs.traits import ROUTING_KEYS, SIGMOID, SOFTMAX, Router, Tokenizer
from ggufsmith.archs.view import View, computed, concat, stack

__all__ = [
    "ALL_LAYERS_SPARSE",
    "ALL_SCALINGS",
    "APPENDED_MTP",
    "ATTENTION_BIAS",
    "CAUSAL",
    "ENOUGH_EXPERTS",
    "EVEN_HEADS",
    "HEADS_FILL_HIDDEN",
    "HYBRID_FIELDS",
    "HYPER_FIELDS",
    "MLP_BIAS",
    "NEVER_NORMALISED",
    "NGRAM_FIELDS",
    "NO_ATTENTION_BIAS",
    "NO_MLP_BIAS",
    "NUMBERED_EXPERTS",
    "ROUTING_KEYS",
    "SIGMOID",
    "SOFTMAX",
    "TANH_GELU",
    "UNUSED_MTP",
    "UNWANTED_MTP",
    "AppendedMtp",
    "Architecture",
    "Block",
    "Builder",
    "Config",
    "Decoder",
    "DeepseekMixture",
    "DeltaNet",
    "DenseLayers",
    "Field",
    "FileFacts",
    "Formula",
    "Hparams",
    "Indexed",
    "LayerKinds",
    "Limit",
    "LinearScaling",
    "LongRope",
    "Mamba",
    "MixedLayers",
    "Mixture",
    "Mla",
    "Mtp",
    "MultimodalRope",
    "Ngrams",
    "NoWindow",
    "QwenMixture",
    "Require",
    "Rope",
    "Router",
    "Rule",
    "Setting",
    "Tokenizer",
    "View",
    "Without",
    "add_mtp_blocks",
    "always_normalised",
    "architecture",
    "attention",
    "blocks_with_mtp",
    "classifier",
    "computed",
    "concat",
    "count_mtp_layers",
    "cuts",
    "decoder",
    "deepseek_feed_forward",
    "deepseek_mixture",
    "delta_recurrence",
    "embeddings_and_head",
    "encoder",
    "feed_forward",
    "fused_attention",
    "fused_experts",
    "fused_feed_forward",
    "has_tensor",
    "hybrid_attention",
    "hybrid_keys",
    "hybrid_norm",
    "hyper_connections",
    "indexer",
    "indexer_fields",
    "kimi_delta_attention",
    "kinds",
    "label_count",
    "mamba_fields",
    "mamba_mixer",
    "mixture",
    "mla_attention",
    "mla_fields",
    "mla_keys",
    "mtp_count",
    "negative_exp",
    "ngram_embedding",
    "norms",
    "plus_one",
    "projection",
    "projection_back",
    "put_experts",
    "qwen_feed_forward",
    "reorder_values",
    "routed_experts",
    "router",
    "routing_keys",
    "shared_width",
    "sliding_layers",
    "sparse_block",
    "stack",
    "tied_head",
    "tiled_delta_net",
    "times",
    "vocabulary_rows",
]
