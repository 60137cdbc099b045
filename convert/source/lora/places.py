"""One spelling for tensor names, since an adapter uses a live model's and its base the published ones."""

import re
from functools import cache
from typing import NamedTuple

from ggufsmith.archs import registry
from ggufsmith.archs.parts.experts import NUMBERED_EXPERTS, PROJECTIONS
from ggufsmith.source.elements import row_count

EMBEDDING = "embed_tokens.weight"
HEAD = "lm_head.weight"

_OUTER = re.compile(r"(?:(?:model|transformer|language_model|text_model|(?:distil|nomic_)?bert|roberta)\.)*")
_USUAL_NAME = dict(zip(PROJECTIONS + NUMBERED_EXPERTS, PROJECTIONS * 2, strict=True))
_ONE_EXPERT = re.compile(rf"(.*\.experts)\.(\d{{1,9}})\.({'|'.join(_USUAL_NAME)})\.weight")


class Place(NamedTuple):
    """A tensor of the live model, or the `part`-th of the equal runs of rows that make it up."""

    name: str
    part: int | None = None

    def rows(self, shape: tuple[int, ...]) -> range:
        """Which of the live tensor's rows a tensor of this shape holds."""
        count, before = row_count(shape), self.part or 0
        return range(before * count, (before + 1) * count)


@cache
def _live_names() -> dict[str, str]:
    declared = {old: new for known in registry.architectures() for old, new in known.live_names.items()}
    return {".block_sparse_moe.": ".mlp.", **declared}


def place_of(name: str) -> Place:
    name = _OUTER.sub("", name, count=1).removesuffix(".mxfp4")
    for published, in_memory in _live_names().items():
        name = name.replace(published, in_memory)
    if not (match := _ONE_EXPERT.fullmatch(name)):
        return Place(name)
    experts, expert, matrix = match[1], int(match[2]), _USUAL_NAME[match[3]]
    if matrix == "down_proj":
        return Place(f"{experts}.down_proj", expert)
    return Place(f"{experts}.gate_up_proj", 2 * expert + (matrix == "up_proj"))
