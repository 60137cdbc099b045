"""Layers that do not attend to the whole text: sliding windows and linear attention."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ggufsmith.archs import kinds
from ggufsmith.archs.config import Config, Hparams
from ggufsmith.archs.facts import FileFacts
from ggufsmith.archs.settings import Field, Setting

_FULL = "full_attention"
_WINDOW_KEY = "attention.sliding_window"
_PATTERN_KEY = f"{_WINDOW_KEY}_pattern"
# Below this, a context cut down to the window would be of no use.
_LEAST_USEFUL_CONTEXT = 1024


@dataclass(frozen=True, kw_only=True)
class NoWindow(Setting):
    """For a llama.cpp graph without a sliding window, which is right only while the text fits in the window.

    `default` is transformers' window. With `switched`, it counts only under `use_sliding_window`.
    `first_layer` is the default of `max_window_layers`, where layers below that have no window.
    """

    name: str = "window"
    default: int | None = None
    switched: bool = False
    first_layer: int | None = None
    by_layer_types: bool = False

    def read(self, config: Config, h: Hparams) -> None:
        window = config.value(("sliding_window",), kinds.integer(0, kinds.U32_MAX), self.default)
        h.window = None if config.get("sliding_window") is None else window
        if self.switched and not config.value(("use_sliding_window",), kinds.flag, False):
            h.window = None
        types = (
            config.value(("layer_types",), kinds.list_of(kinds.text), None) if self.by_layer_types else None
        )
        first = 0
        if self.first_layer is not None:
            first = config.value(("max_window_layers",), kinds.size_or_zero, self.first_layer)
        if not config.problems and (set(types) == {_FULL} if types else first >= h.layers):
            h.window = None

    def check(self, config: Config, h: Hparams) -> None:
        if not h.window or h.window >= h.context:
            return
        why = "llama.cpp has no sliding window in this architecture"
        if h.window < _LEAST_USEFUL_CONTEXT:
            config.refuse("sliding_window", h.window, why)
        else:
            config.notes.append(
                f"the file's context length is {h.window}, not {h.context}: {why}, "
                "so it computes another model on texts longer than the window"
            )
            h.context = h.window

    def resolve(self, config: Config, h: Hparams) -> None:
        config.resolved["sliding_window"] = h.window or None
        if not h.window:
            for key in "layer_types", "use_sliding_window", "max_window_layers":
                config.resolved.pop(key, None)

    def recover(self, file: FileFacts, config: dict[str, Any]) -> None:
        if self.default and not self.switched:
            config["sliding_window"] = None


@dataclass(frozen=True, kw_only=True)
class Period(Setting):
    """Gives `h.period`: layers at its multiples have full attention, and the others are of kind `other`.

    `gguf` is written if the period is not the `default`, or `always`. Build 9222 knows no other pattern.
    For later builds, `h.irregular` holds any other, and the key `listed` marks its `other` layers.
    """

    name: str = "period"
    other: str
    default: int
    gguf: str
    listed: str
    spellings: tuple[str, ...] = ()
    always: bool = False
    # Whether llama.cpp takes a file with no window for one with full attention throughout.
    windowless: bool = False

    def layer_types(self, period: int, layers: int) -> list[str]:
        return [self.other if (layer + 1) % period else _FULL for layer in range(layers)]

    def read(self, config: Config, h: Hparams) -> None:
        h.period = config.value(self.spellings, kinds.size, self.default) if self.spellings else self.default
        h.irregular = None
        types = config.value(("layer_types",), kinds.list_of(kinds.text), None)
        if config.problems or types is None:
            return
        if len(types) != h.layers:
            config.malformed("layer_types", types, f"a list of {h.layers}, one for each layer")
            return
        h.period = types.index(_FULL) + 1 if _FULL in types else max(h.period, h.layers + 1)
        if set(types) - {self.other, _FULL}:
            config.refuse("layer_types", types, f"llama.cpp knows only {self.other} and {_FULL} here")
        elif list(types) != self.layer_types(h.period, h.layers):
            h.irregular = types

    def check(self, config: Config, h: Hparams) -> None:
        if h.irregular:
            if self.listed == self.gguf:
                config.notes.append(
                    "layer_types has no period, so run the file only in a llama.cpp newer than build 9222. "
                    "That build loads it, ignores which layers have a window, and computes another model "
                    "(a tiny test model's logits are out by 0.1 of their variance)"
                )
        elif h.period > h.layers or (h.period == 1 and not self.windowless):
            config.refusals.append(
                f"config.json: layer_types comes to one kind of layer, but llama.cpp aborts unless this "
                f"architecture has both {self.other} and {_FULL}"
            )
        elif h.period == 1:
            h.window = None

    def resolve(self, config: Config, h: Hparams) -> None:
        config.resolved["layer_types"] = list(h.irregular or self.layer_types(h.period, h.layers))
        config.resolved.update(dict.fromkeys(self.spellings, h.period))

    def keys(self, h: Hparams) -> dict[str, Any]:
        if h.irregular:
            return {self.listed: np.array(h.irregular) == self.other}
        if h.period == 1:
            return {}
        return {self.gguf: h.period} if self.always or h.period != self.default else {}

    def recover(self, file: FileFacts, config: dict[str, Any]) -> None:
        layers = min(config["num_hidden_layers"], kinds.MAX_LAYERS)
        no_window = self.windowless and not file.key(_WINDOW_KEY)
        period = 1 if no_window else file.key(self.gguf, self.default)
        if isinstance(marks := file.key(self.listed), list) and not no_window:
            config["layer_types"] = [self.other if mark else _FULL for mark in marks[:layers]]
            period = self.default if period == marks else period
        else:
            config["layer_types"] = self.layer_types(period, layers)
        config.update(dict.fromkeys(self.spellings, period))


def sliding_layers(*, window: int, period: int, **pattern: Any) -> tuple[Setting, ...]:
    """Gives `h.window` and `h.period`, for a llama.cpp graph that has a sliding window."""
    return (
        Field("window", "sliding_window", kinds.length, window, gguf=_WINDOW_KEY),
        Period(other="sliding_attention", default=period, gguf=_PATTERN_KEY, listed=_PATTERN_KEY, **pattern),
    )
