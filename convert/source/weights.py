"""Which files hold a checkpoint's weights, decided in the order that transformers uses."""

from collections.abc import Mapping
from typing import NamedTuple, NoReturn

from ggufsmith.base.context import Context
from ggufsmith.base.scratch import Scratch
from ggufsmith.base.wording import listed
from ggufsmith.errors import GgufsmithError, SourceError
from ggufsmith.source.elements import row_count, row_length
from ggufsmith.source.foreign_formats import refuse_foreign_files
from ggufsmith.source.raw import WeightFile
from ggufsmith.source.repository import Repository, check_inside
from ggufsmith.source.safetensors_header import read_safetensors
from ggufsmith.source.shards import numbered_shards, read_index, require_shards
from ggufsmith.source.stored import Stored

MAX_TENSORS = 2_000_000
_COMPARED_AT_ONCE = 1 << 21

_ENTRY_POINTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".index.json")


class Weights(NamedTuple):
    tensors: dict[str, Stored]
    # MLX changes some tensors as it saves them, and says so only in the files' headers.
    saved_by_mlx: bool = False


def find_weights(repository: Repository, chosen: object, ctx: Context) -> Weights:
    """`chosen` names the weights or their index, as the config's `transformers_weights` may."""
    entry = _entry_point(repository, chosen)
    if entry is None:
        return read_weight_files(repository, numbered_shards(repository) or _no_weights(repository), ctx)
    if entry == _ENTRY_POINTS[0] and chosen is None and repository.has(_ENTRY_POINTS[1]):
        ctx.note(
            f"{repository} holds both {entry} and an index of shards; as in transformers, {entry} is used"
        )
    if not entry.endswith(".index.json"):
        return read_weight_files(repository, [entry], ctx)
    index = read_index(repository, entry)
    names = sorted(set(index.values()))
    # Some tools copy the base model's index beside shards of their own.
    if chosen is None and not any(map(repository.has, names)) and (own := numbered_shards(repository)):
        ctx.note(f"{repository.files.describe(entry)} names none of the shards beside it, and is ignored")
        return read_weight_files(repository, own, ctx)
    require_shards(repository, names)
    return read_weight_files(repository, names, ctx, index)


def read_weight_files(
    repository: Repository, names: list[str], ctx: Context, index: Mapping[str, str] | None = None
) -> Weights:
    """`index` gives each tensor's file, which settles between two copies that differ."""
    tensors: dict[str, Stored] = {}
    failures: list[GgufsmithError] = []
    differing: list[str] = []
    saved_by_mlx = False
    files = repository.open(names)
    for shard, found in zip(names, repository.map(_read_or_fail, files), strict=True):
        if isinstance(found, GgufsmithError):
            failures.append(found)
            continue
        saved_by_mlx |= found.saved_by_mlx
        for name in sorted(found.tensors.keys() & tensors.keys()):
            if not _same_bits(tensors[name], found.tensors[name]):
                differing.append(name)
            if index and index.get(name) != shard:
                del found.tensors[name]
        tensors.update(found.tensors)
        if len(tensors) > MAX_TENSORS:
            raise SourceError(f"{repository} has more tensors than the limit of {MAX_TENSORS:,}")
    if failures:
        raise type(failures[0])(*(problem for failure in failures for problem in failure.problems))
    if differing:
        problem = f"{repository} repeats tensor {listed(differing)} in several shards, with other values"
        if not index or not index.keys() >= set(differing):
            raise SourceError(f"{problem}, and no index says which is meant; save the checkpoint again")
        ctx.note(f"{problem}. The copy in the shard that the index names is used.")
    return Weights(tensors, saved_by_mlx)


def _same_bits(one: Stored, other: Stored) -> bool:
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    rows, step = row_count(one.shape), max(1, _COMPARED_AT_ONCE // max(1, row_length(one.shape)))
    bands = ((start, min(start + step, rows)) for start in range(0, rows, step))
    return all(
        one.read(*band, Scratch()).tobytes() == other.read(*band, Scratch()).tobytes() for band in bands
    )


def _read_or_fail(file: WeightFile) -> Weights | SourceError:
    try:
        if str(file).endswith(".safetensors"):
            tensors, saved_by = read_safetensors(file)
            return Weights(dict(tensors), saved_by == "mlx")
        from ggufsmith.source.torch_file import read_torch_file

        return Weights(read_torch_file(file))
    except SourceError as error:
        return error


def _entry_point(repository: Repository, chosen: object) -> str | None:
    if chosen is None:
        return next(filter(repository.has, _ENTRY_POINTS), None)
    name = check_inside(chosen, f"transformers_weights in {repository.files.describe('config.json')}")
    if not repository.has(name):
        raise SourceError(f"{repository.files.describe(name)} is missing, though the config names it")
    return name


def _no_weights(repository: Repository) -> NoReturn:
    refuse_lone_adapter(repository)
    names = repository.files.names()
    refuse_foreign_files(repository, names)
    problem = f"{repository} has no weights: none of {', '.join(_ENTRY_POINTS)} is there"
    others = [name for name in names if name.endswith(WEIGHT_SUFFIXES)]
    if any("-of-" in name for name in others):
        raise SourceError(f"{problem}. It has shards without their index; copy or download the index too")
    if others:
        raise SourceError(f"{problem}. If {others[0]} holds the model, give that file as the source")
    raise SourceError(f"{problem}; copy or download them")


def refuse_lone_adapter(repository: Repository) -> None:
    if (adapter := repository.files.json_object("adapter_config.json")) is not None:
        base = adapter.get("base_model_name_or_path") or "BASE_MODEL"
        raise SourceError(
            f"{repository} is an adapter with no base model. "
            f"Give the base as the source: {base!s:.200} --lora {repository}. "
            "To keep the adapter in a file of its own, use convert_lora_to_gguf"
        )
