"""The matrices that each rank multiplies, from the cuts that a sharded export makes."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from ggufsmith import sharding
from ggufsmith.archs.cuts import Cut
from ggufsmith.archs.view import Shape, Source
from ggufsmith.model import Model
from ggufsmith.output.planes import planes
from ggufsmith.quant.recipes.rules import layer_of
from ggufsmith.sizing.counting import own_layers
from ggufsmith.sizing.results import RankMatrix, Sharding

# Each output type's tensor types.
Types = Mapping[str, Mapping[str, str]]

_LOOKED_UP = re.compile(r"_embd\.|conv1d|embed_tokens")


def shardings(model: Model, types: Types, tps: Sequence[int], eps: Sequence[int]) -> tuple[Sharding, ...]:
    cuts = model.declared.cuts if model.declared else {}
    # Layers repeat, so each kind of tensor is cut once.
    kinds: dict[tuple[str, Shape, Cut | None], list[str]] = defaultdict(list)
    for name, view in model.tensors.items():
        kinds[re.sub(r"^blk\.\d+\.", "", name), view.shape, cuts.get(name)].append(name)
    shapes = {names[0]: shape for (_, shape, _), names in kinds.items()}
    layers = own_layers(model)

    found = []
    for tp, ep in ((tp, ep) for tp in tps for ep in eps):
        problems = tuple(sharding.cut_problems(shapes, cuts, {}, tp, ep))
        sizes = {} if problems else dict.fromkeys(types, 0)
        matrices = []
        for (kind, whole, cut), names in kinds.items():
            problem = sharding.tp_fault(cut, "f32", tp) if cut else None
            if sharding.is_routed(kind) and whole[0] % ep:
                problem = problem or f"{whole[0]} experts do not divide among {ep} ranks"
            rank = sharding.Rank() if problem else sharding.Rank(tp, ep)
            shape = sharding.rank_view(kind, Source(kind, whole), cut, rank).shape
            broken = {} if problem or not cut else _broken_blocks(cut, names, types, tp)
            sizes = {
                outtype: size
                + sum(plane.size for name in names for plane in planes(name, shape, types[outtype][name]))
                for outtype, size in sizes.items()
                if outtype not in broken
            }
            count = sum(layer_of(name) < layers for name in names)
            if kind == "token_embd.weight" and "output.weight" not in model.tensors:
                kind = "output.weight"
            if count and len(shape) > 1 and kind.endswith(".weight") and not _LOOKED_UP.search(kind):
                matrices.append(
                    RankMatrix(
                        name=kind.removesuffix(".weight"),
                        routed=sharding.is_routed(kind),
                        layers=count,
                        count=math.prod(shape[:-2]),
                        n=None if problem else shape[-2],
                        k=None if problem else shape[-1],
                        problem=problem,
                        broken_blocks=broken,
                    )
                )
        found.append(Sharding(tp=tp, ep=ep, matrices=tuple(matrices), problems=problems, rank_sizes=sizes))
    return tuple(found)


def _broken_blocks(cut: Cut, names: Sequence[str], types: Types, tp: int) -> dict[str, str]:
    broken: dict[str, str] = {}
    for outtype, chosen in types.items():
        for kind in sorted({chosen[name] for name in names}):
            if fault := sharding.tp_fault(cut, kind, tp):
                broken.setdefault(outtype, fault)
    return broken
