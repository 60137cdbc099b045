"""The types of config values. Each returns the value, or raises ValueError with what it expected."""

from collections.abc import Callable
from typing import Any

Kind = Callable[[Any], Any]

U32_MAX = 2**32 - 1
F32_MAX = 3.4e38
F32_TINY = 1.2e-38
# llama.cpp sizes its per-layer and per-expert arrays by these.
MAX_LAYERS = 512
MAX_EXPERTS = 1024
MAX_HEADS = 2**14
MAX_WIDTH = 2**24


def integer(least: int = 1, most: int = MAX_WIDTH) -> Kind:
    """A whole number in a range."""

    def check(value: Any) -> int:
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
            raise ValueError(f"a whole number from {least} to {most}")
        return value

    return check


size = integer()
size_or_zero = integer(0)
length = integer(1, U32_MAX)
head_size = integer(1, MAX_HEADS)
layer_count = integer(1, MAX_LAYERS)
expert_count = integer(1, MAX_EXPERTS)
layer_index = integer(0, MAX_LAYERS)


def real(value: Any) -> float:
    """A positive number that fits a float32."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not F32_TINY <= value <= F32_MAX:
        raise ValueError("a positive number")
    return float(value)


def real_or_zero(value: Any) -> float:
    return 0.0 if value == 0 and not isinstance(value, bool) else real(value)


def flag(value: Any) -> bool:
    if not isinstance(value, int) or value not in (0, 1):
        raise ValueError("true or false")
    return bool(value)


def text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("a string")
    return value


def list_of(kind: Kind) -> Kind:
    def check(value: Any) -> tuple[Any, ...]:
        if not isinstance(value, list | tuple):
            raise ValueError("a list")
        try:
            return tuple(kind(item) for item in value)
        except ValueError as expected:
            raise ValueError(f"a list in which each item is {expected}") from None

    return check


def same_in_all_layers(kind: Kind) -> Kind:
    """One value, which may be repeated in a list with an item a layer."""

    def check(value: Any) -> Any:
        values = set(list_of(kind)(value)) if isinstance(value, list | tuple) else {kind(value)}
        if len(values) != 1:
            raise ValueError("the same in every layer")
        return values.pop()

    return check
