"""Qwen's rotary embedding, which shares its frequencies among an image's three axes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ggufsmith.archs import kinds
from ggufsmith.archs.config import Config, Hparams
from ggufsmith.archs.facts import FileFacts
from ggufsmith.archs.rope import Rope

_SECTIONS = "rope.dimension_sections"
# In radians a token. Qwen3-VL's published sections leave two frequencies below this to no axis.
_NEGLIGIBLE_TURN = 5e-7


@dataclass(frozen=True, kw_only=True)
class MultimodalRope(Rope):
    """Also gives `h.sections`, whose default is `sections`. For text, all three axes are the position.

    The frequencies are dealt to the axes in turn if `interleaved`, and else in three runs.
    """

    sections: tuple[int, ...]
    interleaved: bool = True

    def read(self, config: Config, h: Hparams) -> None:
        for key in "rope_scaling", "rope_parameters":
            given = config.raw.get(key)
            if isinstance(given, Mapping) and given.get("rope_type", given.get("type")) == "mrope":
                config.raw[key] = {**given, "rope_type": "default"}
        super().read(config, h)
        kind = kinds.list_of(kinds.size_or_zero)
        h.sections = self.section(config).value("mrope_section", kind, self.sections)

    def check(self, config: Config, h: Hparams) -> None:
        if not self.interleaved and (len(h.sections) != 3 or 2 * sum(h.sections) != h.rotary):
            key = self.section(config).key("mrope_section")
            config.malformed(key, list(h.sections), f"three numbers that add up to {h.rotary // 2}")

    def keys(self, h: Hparams) -> dict[str, Any]:
        sections, pairs = (*h.sections, 0, 0, 0)[:3], h.rotary // 2
        dealt = sum(sections)

        def is_lost(n: int) -> bool:
            return (
                n % dealt // 3 >= sections[n % dealt % 3] and h.rope_base ** (-n / pairs) > _NEGLIGIBLE_TURN
            )

        if self.interleaved and (not 0 < dealt <= h.head_dim or any(map(is_lost, range(pairs)))):
            # llama.cpp would abort, or leave unrotated the frequencies that no axis is dealt.
            sections = tuple(len(range(axis, pairs, 3)) for axis in range(3))
        return super().keys(h) | {_SECTIONS: np.array([*sections, 0], np.int32)}

    def recover(self, file: FileFacts, config: dict[str, Any]) -> None:
        super().recover(file, config)
        section = config.pop("rope_scaling", {"rope_type": "default"})
        section |= {key: config.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in config}
        section["mrope_section"] = file.key(_SECTIONS)[:3]
        config["rope_parameters"] = section | ({"mrope_interleaved": True} if self.interleaved else {})
