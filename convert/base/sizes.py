"""Sizes as people write them."""

import re

from ggufsmith.errors import UsageError

_PREFIXES = ("", "k", "M", "G", "T")


def parse_size(size: int | str, option: str) -> int:
    """Bytes from `780MB`, `50G`, `1.5GiB` or a plain number. As in llama.cpp, a bare `G` is decimal."""
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", str(size).strip(), re.IGNORECASE)
    if not match:
        raise UsageError(f"{option} is {size!r}, which is no size. Write it like 780MB, 50G or 2GiB.")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return round(float(number) * int((1024 if binary else 1000) ** power))


def format_size(size: float) -> str:
    power = next(
        (power for power in range(len(_PREFIXES)) if size < 999.95 * 1000**power), len(_PREFIXES) - 1
    )
    value = size / 1000**power
    return f"{value:.{0 if power == 0 else 2 if value < 100 else 1}f} {_PREFIXES[power]}B"
