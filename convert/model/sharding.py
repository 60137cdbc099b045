"""Cuts a model into one part for each rank of tensor and expert parallelism."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ggufsmith.archs.cuts import Cut, Segment
from ggufsmith.archs.view import Shape, View, concat
from ggufsmith.errors import SourceError, UnsupportedError, UsageError
from ggufsmith.gguf_io.keys import SHARD_PREFIX
from ggufsmith.quant import formats
from ggufsmith.quant.tensor_names import is_routed

if TYPE_CHECKING:
    from ggufsmith.model.loading import Model

VERSION = 1
_VERSION_KEY = SHARD_PREFIX + "version"
_FIELD_KEYS = tuple(SHARD_PREFIX + name for name in ("tp_size", "ep_size", "tp_rank", "ep_rank"))
# Sizes are suggested up to this.
_LARGEST_SUGGESTION = 256


@dataclass(frozen=True)
class Rank:
    """One of `tp * ep` ranks, with share `tp_rank` of each cut tensor and `ep_rank` of the experts."""

    tp: int = 1
    ep: int = 1
    tp_rank: int = 0
    ep_rank: int = 0

    def experts(self, count: int) -> range:
        """The routed experts that this rank holds, of `count`."""
        return range(self.ep_rank * count // self.ep, (self.ep_rank + 1) * count // self.ep)


def rank_metadata(rank: Rank) -> dict[str, int]:
    values = (rank.tp, rank.ep, rank.tp_rank, rank.ep_rank)
    return {_VERSION_KEY: VERSION, **dict(zip(_FIELD_KEYS, values, strict=True))}


def read_rank(metadata: Mapping[str, object], about: object = "the file") -> Rank | None:
    """The rank that a file was written for, or None for a whole model."""
    found = [metadata.get(key) for key in (_VERSION_KEY, *_FIELD_KEYS)]
    if all(value is None for value in found):
        return None
    version, tp, ep, tp_rank, ep_rank = (
        int(value) if isinstance(value, int | np.integer) else -1 for value in found
    )
    if version > VERSION:
        raise UnsupportedError(
            f"{about} is a shard of version {version}, and this release reads up to {VERSION}. "
            "Upgrade ggufsmith."
        )
    if version < 1 or not (0 <= tp_rank < tp and 0 <= ep_rank < ep):
        raise SourceError(f"{about} is damaged: its {SHARD_PREFIX}* keys name no rank. Convert it again.")
    return Rank(tp, ep, tp_rank, ep_rank)


def rank_view(name: str, view: View, cut: Cut | None, rank: Rank) -> View:
    """A rank's part of a tensor, or `view` itself if that is all of it. The cut must be possible."""
    if is_routed(name):
        experts = rank.experts(view.shape[0])
        view = view.slice(0, experts.start, experts.stop)
    if cut is None:
        return view
    spans = list(_spans(cut, rank))
    if sum(stop - start for start, stop in spans) == view.shape[cut.axis]:
        return view
    return concat([view.slice(cut.axis, *span) for span in spans], cut.axis)


def _spans(cut: Cut, rank: Rank) -> Iterator[tuple[int, int]]:
    offset = 0
    for segment in cut.segments:
        start = offset + rank.tp_rank * segment.count // rank.tp * segment.size
        yield start, start + _share(segment, rank.tp)
        offset += segment.count * segment.size


def _share(segment: Segment, tp: int) -> int:
    return max(1, segment.count // tp) * segment.size


def tp_fault(cut: Cut, type: str, tp: int) -> str | None:
    """Why a tensor of this type cannot be cut for `tp` ranks, if it cannot."""
    for segment in cut.segments:
        if segment.count % tp and not (segment.repeatable and tp % segment.count == 0):
            return f"{segment.count} {segment.unit}s do not divide among {tp} ranks"
    if tp == 1:
        return None
    block, paired = formats.FORMATS[type].block, formats.FORMATS[type].rows_per_line
    shares = [_share(segment, tp) for segment in cut.segments]
    for share in shares:
        if cut.axis == -1 and share % block:
            return f"a rank's {share} columns are not whole {type} blocks of {block}"
        if cut.axis == -2 and share % paired:
            return f"a rank's {share} rows are not whole {type} pairs"
    return None


def cut_problems(
    shapes: Mapping[str, Shape], cuts: Mapping[str, Cut], types: Mapping[str, str], tp: int, ep: int
) -> list[str]:
    """All that rules out these sizes, with the ones that would work. A tensor not in `types` is f32."""
    # Layers repeat, so each kind of cut is tried once, under the name of its first tensor.
    kinds: dict[tuple[Cut, str], str] = {}
    for name in filter(cuts.__contains__, shapes):
        kinds.setdefault((cuts[name], types.get(name, "f32")), name)
    sizes = range(1, _LARGEST_SUGGESTION + 1)
    faults: dict[str, str] = {}
    for kind, name in kinds.items():
        if fault := tp_fault(*kind, tp):
            faults.setdefault(fault, name)
    problems = []
    if faults:
        good = _listed([size for size in sizes if not any(tp_fault(*kind, size) for kind in kinds)])
        reasons = "; ".join(f"{fault} ({name})" for fault, name in faults.items())
        narrower = ", or choose a type with smaller blocks" if "blocks of 256" in reasons else ""
        problems.append(f"--tp {tp} is impossible: {reasons}. Use --tp {good}{narrower}.")
    if tp > 1 and not kinds:
        problems.append(f"--tp {tp} is impossible: this model has no tensor to cut. Use --tp 1.")

    counts = {shape[0] for name, shape in shapes.items() if is_routed(name)}
    if ep > 1 and not counts:
        problems.append(f"--ep {ep} is impossible: this model has no routed experts. Use --ep 1.")
    elif uneven := [count for count in counts if count % ep]:
        good = _listed([size for size in sizes if not any(count % size for count in counts)])
        problems.append(
            f"--ep {ep} is impossible: {uneven[0]} experts do not divide among {ep} ranks. Use --ep {good}."
        )
    return problems


def _listed(sizes: list[int]) -> str:
    return f"{', '.join(map(str, sizes[:-1]))} or {sizes[-1]}" if len(sizes) > 1 else str(sizes[0])


def rank_models(model: Model, tp: int, ep: int, types: Mapping[str, str]) -> list[Model]:
    """Every rank's part, with `tp_rank` counting fastest."""
    _require_possible(model, tp, ep, types)
    ranks = (Rank(tp, ep, tp_rank, ep_rank) for ep_rank in range(ep) for tp_rank in range(tp))
    return [_cut(model, rank) for rank in ranks]


def rank_model(model: Model, rank: Rank) -> Model:
    """One rank's part, whatever its types."""
    _require_possible(model, rank.tp, rank.ep, {})
    return _cut(model, rank)


def _require_possible(model: Model, tp: int, ep: int, types: Mapping[str, str]) -> None:
    if min(tp, ep) < 1:
        raise UsageError(f"--tp and --ep must be 1 or more, not {tp} and {ep}.")
    if model.declared is None:
        raise UnsupportedError("Only a checkpoint can be sharded, not a GGUF file. Convert from the source.")
    shapes = {name: view.shape for name, view in model.tensors.items()}
    if problems := cut_problems(shapes, model.declared.cuts, types, tp, ep):
        raise UsageError(*problems)


def _cut(model: Model, rank: Rank) -> Model:
    # The hyper-parameters stay the whole model's. So llama.cpp finds a tensor of the wrong shape, and stops.
    cuts = model.declared.cuts if model.declared else {}
    tensors = {name: rank_view(name, view, cuts.get(name), rank) for name, view in model.tensors.items()}
    return replace(model, tensors=tensors, metadata={**model.metadata, **rank_metadata(rank)})


def rank_path(path: Path, model: Model) -> Path:
    """`model.gguf` becomes `model-tp0of2-ep1of4.gguf`. A size of 1 is left out of the name."""
    rank = read_rank(model.metadata) or Rank()
    parts = (("tp", rank.tp_rank, rank.tp), ("ep", rank.ep_rank, rank.ep))
    tag = "".join(f"-{kind}{index:0{len(str(size))}}of{size}" for kind, index, size in parts if size > 1)
    return path.with_name(f"{path.name.removesuffix('.gguf')}{tag}.gguf")
