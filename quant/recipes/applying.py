"""Applies a recipe's rules to a model's tensors, with the exceptions that hold under all recipes."""

import math
import re
import tomllib
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from ggufsmith.quant.formats import FORMATS
from ggufsmith.quant.recipes.rules import ModelFacts, Place, Rule
from ggufsmith.quant.tensor_names import layer_of, role_of

_FEED_FORWARD = ("ffn_up", "ffn_gate", "ffn_down")


@cache
def _exceptions() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name("exceptions.toml").read_text(encoding="utf-8"))


@cache
def _protected_names(architecture: str) -> re.Pattern[str]:
    table = _exceptions()["protected"]
    return re.compile("|".join((*table["all"], *table["architecture"].get(architecture, ()))))


def is_protected(name: str, shape: Sequence[int], architecture: str) -> bool:
    """Whether the tensor is a norm, bias, router or the like, which is never quantized."""
    name = name.removesuffix(".lora_a").removesuffix(".lora_b")
    return (
        math.prod(shape[:-1]) == 1
        or not name.endswith("weight")
        or _protected_names(architecture).search(name) is not None
    )


def apply_rules(
    rules: Sequence[Rule],
    default: str,
    columns: Mapping[str, int],
    settled: Collection[str],
    model: ModelFacts,
) -> dict[str, str]:
    """A type for each tensor that is not `settled` already. `columns` has the row length of every one."""
    raised = _exceptions()["at_least_q8_0"].get(model.architecture, ()) if rules else ()
    types = {}
    for place in _places(columns, settled, model):
        kind = next((rule.type for rule in rules if rule.fits(place, model)), default)
        if any(re.search(pattern, place.name) for pattern in raised) and FORMATS[kind].bits_per_weight < 8:
            kind = "q8_0"
        types[place.name] = kind
    return types


def _places(columns: Mapping[str, int], settled: Collection[str], model: ModelFacts) -> Iterator[Place]:
    """Depth as llama-quantize counts it.

    It numbers value projections, and a dense model's feed-forward matrices, in the order in which its
    rules meet them. So hybrid models, and overrides, shift which layers get more bits.
    """
    roles = {name: role_of(name) for name in columns}
    tied = "head" not in roles.values()
    value_projections = sum(role == "attn_v" for role in roles.values())
    met: Counter[str] = Counter()
    for name in sorted(columns, key=lambda name: (layer_of(name), name)):
        if name in settled:
            continue
        role = "head" if tied and roles[name] == "embedding" else roles[name]
        if role == "attn_v":
            position, count = met[role], value_projections
        elif role in _FEED_FORWARD and model.experts <= 1:
            position, count = met[role], model.layers
        else:
            position, count = layer_of(name), model.layers
        yield Place(name, role, columns[name], met[role], position, count)
        met[role] += 1
