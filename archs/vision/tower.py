"""What all projectors share: their keys, the scaling of pixels, and a vision transformer's parts."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from ggufsmith.archs import kinds
from ggufsmith.archs.builder import Block, Builder
from ggufsmith.archs.config import PREPROCESSOR, PROJECTOR_ARCHITECTURE, Config, Hparams
from ggufsmith.archs.declaration import Architecture, Describe, architecture
from ggufsmith.archs.parts.fields import TANH_GELU
from ggufsmith.archs.settings import Field, Limit, Require, Rule, Setting
from ggufsmith.archs.traits import Tokenizer

CHANNELS = 3
EPSILON_KEY = "vision.attention.layer_norm_epsilon"
FFN_KEY = "vision.feed_forward_length"
SCALE_KEY = "vision.projector.scale_factor"
# libmtmd takes GELU's tanh form for the exact one too.
GELUS = ("gelu", *TANH_GELU)
_ACTIVATION_KEYS = {
    **{name: {"use_gelu": True} for name in GELUS},
    **{name: {"use_silu": True} for name in ("silu", "swish")},
    "quick_gelu": {},
}
_ABSENT_KEYS = {"use_gelu": False, "use_silu": False, SCALE_KEY: 4}


class Tower(Protocol):
    layers: int
    hidden: int
    ffn: int
    heads: int
    patch: int
    # The text model's hidden size.
    output: int


def projector(
    projector_type: str,
    classes: str | tuple[str, ...],
    *settings: Setting,
    model_type: str | tuple[str, ...],
    body: str,
    hub_id: str,
    tokenizer: Tokenizer | None = None,
    key_defaults: dict[str, Any] | None = None,
) -> Callable[[Describe], Architecture]:
    """As `architecture`. `projector_type` is the name of its graph in libmtmd."""
    return architecture(
        PROJECTOR_ARCHITECTURE,
        classes,
        _Pixels(projector_type),
        *settings,
        Rule("whole heads", _broken_heads),
        model_type=model_type,
        body=body,
        file_kind="projector",
        hub_id=hub_id,
        tokenizer=tokenizer,
        key_defaults=_ABSENT_KEYS | (key_defaults or {}),
    )


def vision(
    name: str, spellings: str | tuple[str, ...], kind: kinds.Kind, default: Any, gguf: str = ""
) -> Field:
    """A field of `vision_config`."""
    keys = (spellings,) if isinstance(spellings, str) else spellings
    return Field(name, tuple(f"vision_config.{key}" for key in keys), kind, default, gguf=gguf or ())


def tower(
    *, layers: int, hidden: int, ffn: int, heads: int, patch: int, activation: str, output: int
) -> tuple[Setting, ...]:
    """The fields of `Tower`. The arguments are transformers' defaults."""
    return (
        Field("output", "hidden_size", kinds.size, output, gguf="vision.projection_dim"),
        vision("patch", "patch_size", kinds.size, patch, "vision.patch_size"),
        vision("hidden", "hidden_size", kinds.size, hidden, "vision.embedding_length"),
        vision("ffn", "intermediate_size", kinds.size, ffn, FFN_KEY),
        vision("layers", ("depth", "num_hidden_layers"), kinds.layer_count, layers, "vision.block_count"),
        vision(
            "heads",
            ("num_heads", "num_attention_heads"),
            kinds.head_size,
            heads,
            "vision.attention.head_count",
        ),
        _Activation(activation),
    )


def image_size(default: int) -> Field:
    return vision("image", "image_size", kinds.size, default, "vision.image_size")


def _unrotatable(h: Tower) -> str | None:
    return "the tower's heads do not divide between two rotary axes" if h.hidden % (4 * h.heads) else None


ROTARY_AXES = (
    *(
        Require(f"vision_config.{key}", 10000, None, why="libmtmd always rotates with 10000")
        for key in ("rope_theta", "rope_parameters.rope_theta")
    ),
    Limit("rotatable", _unrotatable),
)


def _broken_heads(h: Tower) -> str | None:
    return (
        f"the tower's {h.heads} heads do not divide its width of {h.hidden}" if h.hidden % h.heads else None
    )


def _square_feed_forward(h: Tower) -> str | None:
    if h.ffn != h.hidden:
        return None
    return (
        f"the tower's feed-forward layers are as wide as the tower ({h.hidden}), "
        "and libmtmd would swap their matrices, as it does for its oldest files"
    )


OBLONG_FEED_FORWARD = Limit("oblong feed-forward", _square_feed_forward)


@dataclass(frozen=True)
class _Activation(Setting):
    default: str
    name: str = "activation"

    def read(self, config: Config, h: Hparams) -> None:
        key = "vision_config.hidden_act"
        h.activation = config.value((key,), kinds.text, self.default)
        if isinstance(h.activation, str) and h.activation not in _ACTIVATION_KEYS:
            config.refuse(key, h.activation, "libmtmd has only GELU, quick GELU and SiLU")

    def keys(self, h: Hparams) -> dict[str, Any]:
        return _ACTIVATION_KEYS[h.activation]


def _per_channel(kind: kinds.Kind) -> kinds.Kind:
    def check(value: Any) -> tuple[float, ...]:
        values = kinds.list_of(kind)(value) if isinstance(value, list) else (kind(value),) * CHANNELS
        if len(values) != CHANNELS:
            raise ValueError("one number, or one each for red, green and blue")
        return tuple(values)

    return check


@dataclass(frozen=True)
class _Pixels(Setting):
    """libmtmd divides by 255 and then normalises, so any other scale is folded into the second step."""

    projector_type: str
    name: str = "pixels"

    def read(self, config: Config, h: Hparams) -> None:
        def value(key: str, kind: kinds.Kind, *default: Any) -> Any:
            return config.value((f"{PREPROCESSOR}.{key}",), kind, *default)

        if config.raw.get(PREPROCESSOR) is None:
            config.problems.append(
                f"the checkpoint has no {PREPROCESSOR}.json, which says how to prepare an image: "
                "copy it from the original model, or save the processor beside the weights"
            )
            return
        h.pixel_mean, h.pixel_std = (0.0,) * CHANNELS, (1.0,) * CHANNELS
        if value("do_normalize", kinds.flag, True):
            h.pixel_mean = value("image_mean", _per_channel(kinds.real_or_zero))
            h.pixel_std = value("image_std", _per_channel(kinds.real))
        h.pixel_scale = (
            value("rescale_factor", kinds.real, 1 / 255) if value("do_rescale", kinds.flag, True) else 1
        )

    def keys(self, h: Hparams) -> dict[str, Any]:
        mean, std = (np.divide(each, 255 * h.pixel_scale) for each in (h.pixel_mean, h.pixel_std))
        return {
            "has_vision_encoder": True,
            "projector_type": self.projector_type,
            "vision.image_mean": mean.astype(np.float32),
            "vision.image_std": std.astype(np.float32),
        }


def tower_blocks(m: Builder, prefix: str, count: int) -> Iterator[Block]:
    for b in m.blocks(prefix, count):
        yield Block(m, f"{prefix}.{b.index}.", f"v.blk.{b.index}.", b.index)


def layer(b: Block, name: str, module: str, *shape: int, bias: bool = True) -> None:
    """A linear layer, a convolution or a norm."""
    b[name] = b.take(f"{module}.weight", *shape)
    if bias:
        b[f"{name}.bias"] = b.take(f"{module}.bias", shape[0])


def gated_feed_forward(h: Tower, b: Block, module: str, *, bias: bool) -> None:
    for part in "gate", "up":
        layer(b, f"ffn_{part}", f"{module}.{part}_proj", h.ffn, h.hidden, bias=bias)
    layer(b, "ffn_down", f"{module}.down_proj", h.hidden, h.ffn, bias=bias)


def plain_feed_forward(h: Tower, b: Block, stem: str) -> None:
    layer(b, "ffn_up", f"{stem}1", h.ffn, h.hidden)
    layer(b, "ffn_down", f"{stem}2", h.hidden, h.ffn)
