"""Opens anything that holds a Hugging Face model, without reading its weights."""

import hashlib
import json
import math
import os
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ggufsmith.base.context import Context
from ggufsmith.base.options import OptionGroup, PathLike
from ggufsmith.base.text import json_object
from ggufsmith.errors import SourceError, UsageError
from ggufsmith.source import live
from ggufsmith.source.files import Files, MemoryFiles, WithTokenizer, read_bytes
from ggufsmith.source.foreign_formats import refuse_foreign_files
from ggufsmith.source.quantized.dispatch import decode_tensors
from ggufsmith.source.repository import ADDRESS, Folder, Repository, no_such_folder
from ggufsmith.source.stored import Stored
from ggufsmith.source.weights import WEIGHT_SUFFIXES, Weights, find_weights, refuse_lone_adapter
from ggufsmith.source.wrappers import adapter_tensor, strip_wrappers, without_adapters

_HUB_ID = re.compile(r"(?:\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json", "tiktoken.model")


@dataclass(frozen=True)
class Checkpoint:
    config: dict[str, Any]
    # Float tensors under their usual names: unwrapped, decoded, and with any adapter merged.
    tensors: dict[str, Stored]
    files: Files
    name: str
    hub_id: str | None
    folder: Path | None
    inputs: tuple[Path, ...]
    # Changes whenever the source does. Empty for a model in memory, which could change unseen.
    identity: str
    # The type that `auto` stands for.
    float_type: str
    # Where its parts are. Until `download`, a hub's weights are read by range requests.
    repositories: tuple[Repository, ...] = ()
    saved_by_mlx: bool = False

    def awaits_download(self) -> bool:
        return any(repository.awaits_download() for repository in self.repositories)

    def download(self) -> None:
        for repository in self.repositories:
            repository.download()


@dataclass(frozen=True, kw_only=True)
class SourceOptions(OptionGroup):
    """How a checkpoint is read. `config` and `tokenizer` replace its own."""

    config: Any = None
    tokenizer: Any = None
    lora: PathLike | None = None
    revision: str | None = None
    # Read a hub model's weights by range requests, and never store them.
    remote: bool = False
    pre_tokenizer: str | None = None


def open_checkpoint(source: Any, options: SourceOptions, ctx: Context, *, weights: bool = True) -> Checkpoint:
    """`source` is a folder, a file in one, a hub id, a transformers model or a state dict.

    Without `weights`, `tensors` is empty.
    """
    opener, tokenizer = Opener(ctx), options.tokenizer
    if isinstance(source, str | os.PathLike):
        parts = opener.stored(source, options, weights)
    elif options.revision is not None or options.remote:
        raise UsageError("revision and remote apply to a hub id, not to a model in memory")
    else:
        parts = opener.live(source, options.config, tokenizer, weights)
    float_type = float_type_of(parts.tensors, parts.config)
    tensors = decode_tensors(parts.tensors, parts.config, parts.files)
    files = parts.files
    adapter = None if options.lora is None else opener.repository(options.lora)
    if adapter is not None and tokenizer is None and any(map(adapter.has, _VOCABULARIES)):
        ctx.note(f"using the tokenizer and chat template that were saved with the adapter {adapter}")
        files = WithTokenizer(files, adapter.files)
    if weights and (adapter is not None or parts.adapted is not None):
        from ggufsmith.source.lora.merging import merge_adapters

        merge_adapters(tensors, parts.config, parts.adapted, adapter, ctx)
    if tokenizer is not None:
        files = WithTokenizer(files, opener.tokenizer(tokenizer))
    return Checkpoint(
        config=parts.config,
        tensors=tensors,
        files=files,
        name=parts.name,
        hub_id=parts.repository.hub_id if parts.repository else None,
        folder=parts.repository.folder if parts.repository else None,
        inputs=tuple(path for repository in opener.used for path in repository.inputs()),
        identity=opener.identity(parts.config) if parts.repository else "",
        float_type=float_type,
        repositories=tuple(opener.used),
        saved_by_mlx=parts.saved_by_mlx,
    )


@dataclass(frozen=True)
class _Parts:
    config: dict[str, Any]
    tensors: dict[str, Stored]
    files: Files
    name: str
    repository: Repository | None = None
    # A live PEFT model, whose adapters are still to be merged.
    adapted: Any = None
    saved_by_mlx: bool = False


class Opener:
    """Opens the parts of one checkpoint, and remembers where each came from."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._live_contents = hashlib.sha256()
        self.used: list[Repository] = []

    def repository(
        self, place: str | os.PathLike[str], revision: str | None = None, remote: bool = False
    ) -> Repository:
        text = os.path.expanduser(place)
        found: Repository
        if os.path.isdir(text):
            if revision is not None:
                raise UsageError(f"{text} is a folder, and a revision applies only to a hub id")
            found = Folder(Path(text))
            if found.hub_id:
                from ggufsmith.source.hub.gaps import check_snapshot_folder

                check_snapshot_folder(found.hub_id, found.folder, self._ctx)
        elif os.path.exists(text):
            raise SourceError(f"{text} is a file; give the folder that holds the checkpoint")
        elif ADDRESS.match(text):
            from ggufsmith.source.hub.snapshot import open_address

            found = open_address(text, revision, remote, self._ctx)
        elif _HUB_ID.fullmatch(text := Path(text).as_posix() if isinstance(place, Path) else text):
            from ggufsmith.source.hub.snapshot import open_snapshot

            found = open_snapshot(text, revision, remote, self._ctx)
        else:
            raise SourceError(f"{no_such_folder(text)}; give a checkpoint's folder or a hub id (owner/name)")
        self.used.append(found)
        return found

    def stored(self, source: PathLike, options: SourceOptions, weights: bool) -> _Parts:
        path, chosen, config = Path(os.path.expanduser(source)), None, options.config
        if os.path.isfile(path):
            if path.name.endswith(WEIGHT_SUFFIXES):
                chosen = path.name
            elif path.suffix == ".json":
                config = path if config is None else config
            else:
                hint = "; `ggufsmith quantize` takes a GGUF" if path.suffix == ".gguf" else ""
                raise SourceError(f"{path} is not a checkpoint: give the folder with its config.json{hint}")
            source = path.parent
        repository = self.repository(source, options.revision, options.remote)
        chosen = chosen or repository.chosen
        settings = _own_config(repository) if config is None else self.config(config)
        found = Weights({})
        if weights:
            found = find_weights(repository, chosen or settings.get("transformers_weights"), self._ctx)
            if repository.has("adapter_config.json"):
                self._ctx.note(f"{repository} also holds an adapter, which is merged only with --lora")
        tensors = strip_wrappers(found.tensors)
        if unmerged := adapter_tensor(tensors):
            raise SourceError(
                f"{repository} was saved with its adapter unmerged (tensor {unmerged:.200}). Merge it with "
                "PEFT's merge_and_unload and save again, or give the base model and --lora ADAPTER"
            )
        if any(".base_layer." in name for name in tensors):
            self._ctx.note(
                f"{repository} has PEFT's names but none of an adapter's tensors. "
                "If the adapter was not merged before saving, the file is the base model."
            )
            tensors = without_adapters(tensors)
        return _Parts(
            settings, tensors, repository.files, repository.name, repository, saved_by_mlx=found.saved_by_mlx
        )

    def live(self, source: Any, config: Any, tokenizer: Any, weights: bool) -> _Parts:
        if not isinstance(source, Mapping) and not hasattr(source, "state_dict"):
            raise UsageError(
                f"the source must be a path, a hub id, a model or a state dict, not {type(source).__name__}"
            )
        model = live.inner_model(source)
        config = getattr(model, "config", None) if config is None else config
        if config is None:
            raise UsageError("a state dict needs its config: pass config=model.config")
        if tokenizer is None:
            raise UsageError("a model in memory needs its tokenizer: pass tokenizer= (object, folder or id)")
        settings = self.config(config)
        contents = {"config.json": json.dumps(settings).encode()}
        if (generation := getattr(model, "generation_config", None)) is not None:
            contents["generation_config.json"] = generation.to_json_string().encode()
        state = {} if not weights else source if isinstance(source, Mapping) else model.state_dict()
        tensors = strip_wrappers(live.live_tensors(state))
        adapted = model if weights and getattr(model, "peft_config", None) else None
        if adapted is not None:
            tensors = without_adapters(tensors)
        elif adapter_tensor(tensors):
            raise UsageError(
                "this state dict holds an unmerged adapter without its settings; pass the PEFT model itself"
            )
        origin = getattr(config, "name_or_path", None) or settings.get("_name_or_path") or ""
        name = Folder(Path(str(origin))).name if origin else str(settings.get("model_type") or "model")
        return _Parts(settings, tensors, MemoryFiles(contents), name, adapted=adapted)

    def tokenizer(self, tokenizer: Any) -> Files:
        if isinstance(tokenizer, str | os.PathLike):
            path = Path(os.path.expanduser(tokenizer))
            return self.repository(path.parent if os.path.isfile(path) else tokenizer).files
        contents = live.tokenizer_files(tokenizer)
        for name in sorted(contents):
            self._live_contents.update(contents[name])
        return MemoryFiles(contents)

    def identity(self, config: dict[str, Any]) -> str:
        states = [repository.state() for repository in self.used]
        return hashlib.sha256(
            json.dumps([config, states, self._live_contents.hexdigest()]).encode()
        ).hexdigest()

    def config(self, config: Any, revision: str | None = None) -> dict[str, Any]:
        if not isinstance(config, str | os.PathLike):
            return live.config_of(config)
        if os.path.isfile(config):
            return json_object(read_bytes(Path(config)), str(config), code_page=True)
        return _own_config(self.repository(config, revision))


def _own_config(repository: Repository) -> dict[str, Any]:
    config = repository.files.json_object("config.json")
    if config is not None:
        return config
    refuse_lone_adapter(repository)
    below = sorted(repository.folder.glob("*/config.json")) if repository.folder else []
    below += sorted(repository.folder.glob("snapshots/*/config.json")) if repository.folder else []
    if not below and not repository.has("model.safetensors"):
        refuse_foreign_files(repository, repository.files.names())
    hint = f"did you mean {below[-1].parent}?" if below else "give the folder that `save_pretrained` wrote"
    raise SourceError(f"{repository} has no config.json; {hint}")


def float_type_of(tensors: Mapping[str, Stored], config: Mapping[str, Any]) -> str:
    """bf16 if the matrices are, and otherwise f16, as llama.cpp's converter chooses."""
    sizes: Counter[str] = Counter()
    for tensor in tensors.values():
        if tensor.dtype in ("bf16", "f16") and len(tensor.shape) > 1:
            sizes[tensor.dtype] += math.prod(tensor.shape)
    if not tensors:
        return "bf16" if (config.get("dtype") or config.get("torch_dtype")) == "bfloat16" else "f16"
    return "bf16" if sizes["bf16"] > sizes["f16"] else "f16"
