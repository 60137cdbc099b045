"""Models in which only some layers have attention."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ggufsmith.archs.config import Config, Hparams
from ggufsmith.archs.facts import FileFacts
from ggufsmith.archs.settings import Setting


@dataclass(frozen=True)
class MixedLayers(Setting):
    """Refuses `h.layer_types` that lack one of the `needed` kinds.

    With `by_kv_heads`, llama.cpp knows a layer without attention by its having no KV heads.
    """

    needed: tuple[str, ...]
    by_kv_heads: bool = False
    name: str = "mixed layers"

    def check(self, config: Config, h: Hparams) -> None:
        config.refusals += [
            f"config.json: no layer is of the type {kind}, and this architecture converts only with one"
            for kind in self.needed
            if kind not in h.layer_types
        ]

    def keys(self, h: Hparams) -> dict[str, Any]:
        counts = np.array([h.kv_heads * (kind == "full_attention") for kind in h.layer_types], np.int32)
        return {"attention.head_count_kv": counts} if self.by_kv_heads else {}

    def recover(self, file: FileFacts, config: dict[str, Any]) -> None:
        if isinstance(config.get("num_key_value_heads"), list):
            config["num_key_value_heads"] = max(config["num_key_value_heads"])
