"""Parameters and the KV cache, counted from a model's tensors and keys."""

from ggufsmith.model.loading import Model
from ggufsmith.quant.tensor_names import EMBEDDING, HEAD, is_routed, layer_of

_F16, _F32 = 2, 4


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
        return model.count(key, default)

    if (convolution := model.tensors.get(f"blk.{layer}.ssm_conv1d.weight")) is not None:
        channels, kernel = convolution.shape
        return _F32 * (channels * (kernel - 1) + count("ssm.inner_size") * count("ssm.state_size"))

    heads = count("attention.head_count", 1)
    head_size = count("embedding_length") // heads
    # Latent attention reads its values from the cached keys.
    values = 0 if count("attention.kv_lora_rank") else count("attention.value_length", head_size)
    width = count("attention.head_count_kv", heads) * (count("attention.key_length", head_size) + values)
    width += count("attention.indexer.key_length")

    # The file omits the period where it is llama.cpp's default, so it comes from the declaration.
    period = getattr(model.declared.hparams, "period", 1) if model.declared else 1
    window = count("attention.sliding_window") if (layer + 1) % period else 0
    return _F16 * width * min(context, window or context)
