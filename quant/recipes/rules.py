"""What a recipe is made of, and the facts about a tensor that its rules can ask for."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from ggufsmith.quant.tensor_names import is_routed

DEPTH = re.compile(r"spread|middle|(first|last) (1/)?([1-9]\d{0,5})")


@dataclass(frozen=True)
class ModelFacts:
    architecture: str
    layers: int
    experts: int
    heads: int
    kv_heads: int
    has_importance: bool

    @property
    def gqa(self) -> int:
        return self.heads // self.kv_heads if self.kv_heads else 0

    @property
    def class_70b(self) -> bool:
        """Whether llama.cpp would call the model a 70B, which it judges by depth."""
        if self.architecture in ("llama", "llama-embed"):
            return self.layers == 80 and self.heads != self.kv_heads
        return self.layers == {"qwen2": 80, "deci": 80, "olmo": 80, "jais2": 68}.get(self.architecture)


@dataclass(frozen=True)
class Place:
    """A tensor is number `position` of `count` along the model's depth; -1 if it lies outside the layers.

    `earlier` counts the tensors of its role that the rules have met before it.
    """

    name: str
    role: str
    columns: int
    earlier: int
    position: int
    count: int


@dataclass(frozen=True)
class Rule:
    """Gives `type` to the tensors for which every condition that is not None holds."""

    type: str
    role: str | None = None
    name: str | None = None
    routed: bool | None = None
    depth: str | None = None
    architecture: str | None = None
    experts: int | None = None
    min_gqa: int | None = None
    class_70b: bool | None = None
    importance: bool | None = None
    min_experts: int | None = None
    columns_divide: int | None = None
    order: str | None = None

    def fits(self, place: Place, model: ModelFacts) -> bool:
        return (
            self.role in (None, place.role)
            and self.routed in (None, is_routed(place.name))
            and self.architecture in (None, model.architecture)
            and self.experts in (None, model.experts)
            and self.class_70b in (None, model.class_70b)
            and self.importance in (None, model.has_importance)
            and model.gqa >= (self.min_gqa or 0)
            and model.experts >= (self.min_experts or 0)
            and place.columns % (self.columns_divide or 1) == 0
            and (self.order is None or _lies_at(self.order, place.earlier, place.count))
            and (self.name is None or re.search(self.name, place.name) is not None)
            and (self.depth is None or _lies_at(self.depth, place.position, place.count))
        )


def _lies_at(depth: str, position: int, count: int) -> bool:
    if position < 0:
        return False
    if depth == "spread":
        eighth = count // 8
        return position < eighth or position >= 7 * count // 8 or (position - eighth) % 3 == 2
    if depth == "middle":
        return count // 8 <= position < 7 * count // 8
    end, amount = depth.split()
    span = count // int(amount[2:]) if amount.startswith("1/") else int(amount)
    return position < span if end == "first" else position >= count - span


@dataclass(frozen=True)
class Recipe:
    """Exact names come first, then the rules in order, then `default` or else the recipe `base`."""

    name: str | None = None
    file_type: int | None = None
    default: str | None = None
    base: str | None = None
    rules: tuple[Rule, ...] = ()
    tensors: Mapping[str, str] = field(default_factory=dict)
