"""A residual stream in four copies, which learned weights mix before and after each part of a layer."""

import numpy as np

from ggufsmith.archs import kinds
from ggufsmith.archs.builder import Block
from ggufsmith.archs.parts.fields import Decoder
from ggufsmith.archs.settings import Field, Limit

STREAMS = 4

# Both families that have them also clamp their feed-forward layers.
HYPER_FIELDS = (
    Field("streams", "hc_mult", kinds.size, STREAMS, gguf="hyper_connection.count"),
    Field("balancings", "hc_sinkhorn_iters", kinds.size, 20, gguf="hyper_connection.sinkhorn_iterations"),
    Field("hyper_eps", "hc_eps", kinds.real, 1e-6, gguf="hyper_connection.epsilon"),
    Limit(
        "four streams", lambda h: None if h.streams == STREAMS else f"hc_mult must be {STREAMS} for llama.cpp"
    ),
    Field(
        "clamp",
        "swiglu_limit",
        kinds.real,
        10.0,
        gguf=("swiglu_clamp_exp", "swiglu_clamp_shexp"),
        from_file=lambda file: np.ravel(file.key("swiglu_clamp_exp"))[0].item(),
    ),
)


def hyper_connections(h: Decoder, b: Block) -> None:
    """A layer's or, given the whole model, the one that merges the streams before the head."""
    if b is b.model:
        places = {"output_hc_": ("model.hc_head_", "model.hc_head.hc_")}
        weights, scales = STREAMS, 1
    else:
        places = {f"hc_{part}_": (f"hc_{part}_", f"{part}_hc.") for part in ("attn", "ffn")}
        weights, scales = (2 + STREAMS) * STREAMS, 3
    shapes = {"fn": (weights, STREAMS * h.hidden), "base": (weights,), "scale": (scales,)}
    for name, prefixes in places.items():
        for leaf, shape in shapes.items():
            b.put(name + leaf, b.take(tuple(prefix + leaf for prefix in prefixes), *shape), f32=True)
