"""Parameters and the KV cache, counted from a model's tensors and keys."""

import numpy as np

from ggufsmith.model.loading import Model
from ggufsmith.quant.tensor_names import EMBEDDING, HEAD, is_routed, layer_of

_F16, _F32 = 2, 4
_CONVOLUTIONS = ("ssm_conv1d", "ssm_conv1d_q", "ssm_conv1d_k", "ssm_conv1d_v", "shortconv.conv")


def own_layers(model: Model) -> int:
    """The layers before any for multi-token prediction."""
    return model.count("block_count") - model.count("nextn_predict_layers")


def parameter_counts(model: Model) -> tuple[int, int, int]:
    """All parameters and those that one token meets, both without the MTP layers, and then those layers'."""
    layers, used = own_layers(model), model.count("expert_used_count")
    total = active = predicting = 0
    # Where llama.cpp cannot tie the head, the file holds the embedding twice.
    copied = model.tensors.get(HEAD) is model.tensors[EMBEDDING]
    for name, view in model.tensors.items():
        if layer_of(name) >= layers:
            predicting += view.size
        # Tables of rope factors are computed from the config, not trained.
        elif not name.startswith("rope_") and not (copied and name == HEAD):
            total += view.size
            if is_routed(name):
                active += view.size // view.shape[0] * used
            # A token meets only a few rows of a table of n-grams.
            elif name != "per_layer_token_embd.weight":
                active += view.size
    return total, active, predicting


def kv_cache_size(model: Model, context: int) -> int:
    return sum(_layer_cache(model, layer, context) for layer in range(own_layers(model)))


def _layer_cache(model: Model, layer: int, context: int) -> int:
    def count(key: str, default: int = 0) -> int:
        values = np.ravel(model.metadata.get(f"{model.architecture}.{key}", default))
        return int(values[min(layer, len(values) - 1)])

    def has(name: str) -> bool:
        return f"blk.{layer}.{name}.weight" in model.tensors

    heads = count("attention.head_count", 1)
    if kernels := [model.tensors[f"blk.{layer}.{name}.weight"] for name in _CONVOLUTIONS if has(name)]:
        state = count("ssm.inner_size") * count("ssm.state_size") or heads * count("kda.head_dim") ** 2
        return _F32 * (state + sum(each.size - each.size // each.shape[-1] for each in kernels))
    if layer >= own_layers(model) - count("attention.shared_kv_layers"):
        return 0

    # The file omits the period where it is llama.cpp's default, so it comes from the declaration.
    period = getattr(model.declared.hparams, "period", 1) if model.declared else 1
    pattern = model.metadata.get(f"{model.architecture}.attention.sliding_window_pattern")
    slides = (
        count("attention.sliding_window_pattern") if isinstance(pattern, np.ndarray) else (layer + 1) % period
    )
    window = count("attention.sliding_window") if slides else 0

    def head_size(part: str) -> int:
        usual = count(f"attention.{part}_length", count("embedding_length") // heads)
        return count(f"attention.{part}_length_swa", usual) if window else usual

    # Latent attention reads its values from the cached keys.
    values = 0 if count("attention.kv_lora_rank") else head_size("value")
    width = count("attention.head_count_kv", heads) * (head_size("key") + values)
    width += count("attention.indexer.key_length")
    return _F16 * width * min(context, window or context)
