"""The shards of a checkpoint, by their index or else by the numbers in their names."""

import re
from collections import defaultdict

from ggufsmith.base.wording import listed
from ggufsmith.errors import SourceError
from ggufsmith.source.repository import Repository, check_inside

MAX_SHARDS = 10_000

_NUMBERED = re.compile(
    r"((?:pytorch_)?model(?:\.safetensors)?[-_.])(\d{1,9})(?:-of-(\d{1,9}))?\.(safetensors|bin)"
)


def read_index(repository: Repository, index_name: str) -> dict[str, str]:
    """The shard of each tensor."""
    where = repository.files.describe(index_name)
    weight_map = (repository.files.json_object(index_name) or {}).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise SourceError(f"{where} has no weight_map; copy or download it again")
    distinct = {str(name): name for name in weight_map.values()}
    if len(distinct) > MAX_SHARDS:
        raise SourceError(f"{where} names more shards than the limit of {MAX_SHARDS:,}")
    for name in distinct.values():
        check_inside(name, where)
    return weight_map


def require_shards(repository: Repository, names: list[str]) -> None:
    if missing := [repository.files.describe(name) for name in names if not repository.has(name)]:
        raise SourceError(*(f"shard {path} is missing; copy or download it" for path in missing))


def numbered_shards(repository: Repository) -> list[str]:
    """The one whole set of files such as model-00001-of-00003.safetensors, or none."""
    found = [match for name in repository.files.names() if (match := _NUMBERED.fullmatch(name))]
    sets = defaultdict(list)
    for match in [match for match in found if match[4] == "safetensors"] or found:
        sets[match[1], match[3]].append(match)
    if not sets:
        return []
    if len(sets) > 1:
        raise SourceError(
            f"{repository} has no index to choose between its sets of shards "
            f"({listed([each[0][0] for each in sets.values()], 3)}); remove those of the older save"
        )
    (matches,) = sets.values()
    first, numbers = matches[0], [int(match[2]) for match in matches]
    # Numbers start at 0 or at 1. From 0, the total may be the count or the last number.
    start = min(1, *numbers)
    last = max(*numbers, int(first[3] or 0) - 1 + start)
    if last > MAX_SHARDS:
        raise SourceError(f"{repository} has more shards than the limit of {MAX_SHARDS:,}")
    ending = first[0][first.end(2) :]
    held = {int(match[2]): match[0] for match in matches}
    names = [held.get(n, f"{first[1]}{n:0{len(first[2])}}{ending}") for n in range(start, last + 1)]
    require_shards(repository, names)
    return names
