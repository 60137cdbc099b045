"""The matrices that each rank multiplies, from the cuts that a sharded export makes."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ggufsmith.archs.cuts import Cut
from ggufsmith.archs.view import Shape, Source
from ggufsmith.commands.estimate.counts import own_layers
from ggufsmith.commands.estimate.estimates import RankMatrix, Sharding
from ggufsmith.gguf_io.planes import planes
from ggufsmith.model import sharding
from ggufsmith.model.loading import Model
from ggufsmith.quant.tensor_names import HEAD, is_routed, layer_of

# Each output type's tensor types.
Types = Mapping[str, Mapping[str, str]]

_NOT_MULTIPLIED = re.compile(r"_embd$|conv1d|_norm$|\.bias$")


class _Kind(NamedTuple):
    """Tensors that differ only in their layer and type, and so are cut alike. `name` is the first's."""

    name: str
    shape: Shape
    cut: Cut | None
    layers: int
    # For each output type, how many of the tensors have each type.
    types: Mapping[str, Counter[str]]


def shardings(model: Model, types: Types, tps: Sequence[int], eps: Sequence[int]) -> tuple[Sharding, ...]:
    cuts = model.declared.cuts if model.declared else {}
    groups = defaultdict(list)
    for name, view in model.tensors.items():
        groups[_short(name), view.shape, cuts.get(name)].append(name)
    layers = own_layers(model)
    kinds = [
        _Kind(
            names[0],
            shape,
            cut,
            sum(layer_of(name) < layers for name in names),
            {outtype: Counter(chosen[name] for name in names) for outtype, chosen in types.items()},
        )
        for (_, shape, cut), names in groups.items()
    ]
    # A tied embedding is multiplied too, as the head.
    renamed = {} if HEAD in model.tensors else {"token_embd": "output"}
    return tuple(_sharding(kinds, sharding.Rank(tp, ep), renamed) for tp in tps for ep in eps)


def _short(name: str) -> str:
    return re.sub(r"^blk\.\d+\.|\.weight$", "", name)


def _sharding(kinds: Sequence[_Kind], rank: sharding.Rank, renamed: Mapping[str, str]) -> Sharding:
    cuts = {kind.name: kind.cut for kind in kinds if kind.cut}
    problems = sharding.cut_problems({kind.name: kind.shape for kind in kinds}, cuts, {}, rank.tp, rank.ep)
    sizes = {} if problems else dict.fromkeys(kinds[0].types, 0)
    matrices = []
    for kind in kinds:
        problem = _problem(kind, rank)
        whole = Source(kind.name, kind.shape)
        shape = (whole if problem else sharding.rank_view(kind.name, whole, kind.cut, rank)).shape
        broken = {} if problem else _broken_blocks(kind, rank.tp)
        sizes = {
            outtype: size + _size(kind.name, shape, kind.types[outtype])
            for outtype, size in sizes.items()
            if outtype not in broken
        }
        name = renamed.get(_short(kind.name), _short(kind.name))
        if kind.layers and len(shape) > 1 and not _NOT_MULTIPLIED.search(name):
            matrices.append(
                RankMatrix(
                    name=name,
                    routed=is_routed(kind.name),
                    layers=kind.layers,
                    count=math.prod(shape[:-2]),
                    n=None if problem else shape[-2],
                    k=None if problem else shape[-1],
                    problem=problem,
                    broken_blocks=broken,
                )
            )
    return Sharding(
        tp=rank.tp, ep=rank.ep, matrices=tuple(matrices), problems=tuple(problems), rank_sizes=sizes
    )


def _size(name: str, shape: Shape, types: Counter[str]) -> int:
    return sum(count * plane.size for type, count in types.items() for plane in planes(name, shape, type))


def _problem(kind: _Kind, rank: sharding.Rank) -> str | None:
    if is_routed(kind.name) and kind.shape[0] % rank.ep:
        return f"{kind.shape[0]} experts do not divide among {rank.ep} ranks"
    return sharding.tp_fault(kind.cut, "f32", rank.tp) if kind.cut else None


def _broken_blocks(kind: _Kind, tp: int) -> dict[str, str]:
    return {
        outtype: fault
        for outtype, types in kind.types.items()
        for type in types
        if kind.cut and (fault := sharding.tp_fault(kind.cut, type, tp))
    }
