"""Which files hold a checkpoint's weights, decided in the order that transformers uses."""

from ggufsmith.base.context import Context
from ggufsmith.errors import GgufsmithError, SourceError
from ggufsmith.source.raw import WeightFile
from ggufsmith.source.repository import Repository, check_inside
from ggufsmith.source.safetensors_header import read_safetensors
from ggufsmith.source.stored import Stored

MAX_SHARDS = 10_000
MAX_TENSORS = 2_000_000

_ENTRY_POINTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".index.json")


def find_weights(repository: Repository, chosen: object, ctx: Context) -> dict[str, Stored]:
    """`chosen` names the weights or their index, as the config's `transformers_weights` may."""
    entry = _entry_point(repository, chosen)
    if entry == _ENTRY_POINTS[0] and chosen is None and repository.has(_ENTRY_POINTS[1]):
        ctx.note(
            f"{repository} holds both {entry} and an index of shards; as in transformers, {entry} is used"
        )
    names = _shard_names(repository, entry) if entry.endswith(".index.json") else [entry]
    return read_weight_files(repository, names)


def read_weight_files(repository: Repository, names: list[str]) -> dict[str, Stored]:
    tensors: dict[str, Stored] = {}
    failures: list[GgufsmithError] = []
    files = repository.open(names)
    for file, found in zip(files, repository.map(_read_or_fail, files), strict=True):
        if isinstance(found, GgufsmithError):
            failures.append(found)
            continue
        if repeated := [name for name in found if name in tensors]:
            problem = f"{file} repeats tensor {repeated[0]} of another shard; save the checkpoint again"
            failures.append(SourceError(problem))
        tensors.update(found)
        if len(tensors) > MAX_TENSORS:
            raise SourceError(f"{repository} has more tensors than the limit of {MAX_TENSORS:,}")
    if failures:
        raise type(failures[0])(*(problem for failure in failures for problem in failure.problems))
    return tensors


def _read_or_fail(file: WeightFile) -> dict[str, Stored] | SourceError:
    try:
        if str(file).endswith(".safetensors"):
            return dict(read_safetensors(file))
        from ggufsmith.source.torch_file import read_torch_file

        return read_torch_file(file)
    except SourceError as error:
        return error


def _entry_point(repository: Repository, chosen: object) -> str:
    if chosen is not None:
        name = check_inside(chosen, f"transformers_weights in {repository.files.describe('config.json')}")
        if not repository.has(name):
            raise SourceError(f"{repository.files.describe(name)} is missing, though the config names it")
        return name
    for name in _ENTRY_POINTS:
        if repository.has(name):
            return name
    refuse_lone_adapter(repository)
    problem = f"{repository} has no weights: none of {', '.join(_ENTRY_POINTS)} is there"
    others = [name for name in repository.files.names() if name.endswith(WEIGHT_SUFFIXES)]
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
            f"Give the base as the source: {base!s:.200} --lora {repository}"
        )


def _shard_names(repository: Repository, index_name: str) -> list[str]:
    where = repository.files.describe(index_name)
    weight_map = (repository.files.json_object(index_name) or {}).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise SourceError(f"{where} has no weight_map; copy or download it again")
    distinct = {str(name): name for name in weight_map.values()}
    if len(distinct) > MAX_SHARDS:
        raise SourceError(f"{where} names more shards than the limit of {MAX_SHARDS:,}")
    names = sorted(check_inside(name, where) for name in distinct.values())
    if missing := [repository.files.describe(name) for name in names if not repository.has(name)]:
        raise SourceError(*(f"shard {path} is missing; copy or download it" for path in missing))
    return names
