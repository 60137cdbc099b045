"""How many tokens each routed expert saw."""

import statistics
from dataclasses import dataclass

from ggufsmith.quant.tensor_names import is_routed


@dataclass(frozen=True)
class ExpertCoverage:
    """For each expert of a layer, the tokens that the router sent it, and those that it saw in all."""

    layer: int
    routed: tuple[int, ...]
    seen: tuple[int, ...]


class Tally:
    """Counts one layer's tokens."""

    def __init__(self, experts: int) -> None:
        self._routed = [0] * experts
        self._seen = [0] * experts

    def count(self, tensor: str, expert: int, routed: int, seen: int) -> None:
        if is_routed(tensor):
            self._routed[expert], self._seen[expert] = routed, seen

    def result(self, layer: int) -> list[ExpertCoverage]:
        return [ExpertCoverage(layer, tuple(self._routed), tuple(self._seen))] if any(self._seen) else []


def summary(coverage: list[ExpertCoverage]) -> list[str]:
    routed = [count for layer in coverage for count in layer.routed]
    seen = [count for layer in coverage for count in layer.seen]
    if not routed:
        return []
    lines = [
        f"the router sent each expert {min(routed):,} to {max(routed):,} calibration tokens "
        f"(median {statistics.median_low(routed):,})"
    ]
    if helped := sum(total > own for total, own in zip(seen, routed, strict=True)):
        lines[0] += f"; {helped} of {len(seen)} experts were given more, and each saw at least {min(seen):,}"
    if unseen := seen.count(0):
        lines.append(f"{unseen} experts saw no token and are not calibrated; use the expert coverage auto")
    return lines
