"""An adapter that stays apart from its base, of which only the config is read."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from ggufsmith.archs.tensor_usage import TOWERS
from ggufsmith.base.context import Context
from ggufsmith.base.scratch import Scratch
from ggufsmith.base.wording import listed
from ggufsmith.errors import SourceError, UnsupportedError, UsageError
from ggufsmith.source.checkpoint import Checkpoint, Opener, SourceOptions, float_type_of
from ggufsmith.source.elements import Floats
from ggufsmith.source.lora.adapters import Adapter, from_repository
from ggufsmith.source.lora.merging import Base, is_vocabulary
from ggufsmith.source.lora.places import HEAD, Place, place_of
from ggufsmith.source.lora.targets import Changes, changes_of
from ggufsmith.source.lora.tracing import Patches
from ggufsmith.source.stored import Stored

_LAYER = re.compile(r"\.(\d{1,9})\.")
_POOLER = re.compile(r"\bpooler\.dense\.")
_NARROWING = ("layers_to_transform", "exclude_modules")


def open_adapter(source: Any, options: SourceOptions, ctx: Context) -> tuple[Checkpoint, Adapter]:
    """The checkpoint has the adapter's name and files, and its base's config, which `options` may give."""
    if not isinstance(source, str | os.PathLike):
        raise UsageError("give the adapter as a folder or a hub id; PEFT's save_pretrained writes the folder")
    path = os.path.expanduser(source)
    if os.path.isfile(path) and os.path.basename(path).startswith("adapter_"):
        source = os.path.dirname(path) or "."
    opener = Opener(ctx)
    repository = opener.repository(source, options.revision, options.remote)
    adapter = from_repository(repository, ctx)
    config = _named_base(adapter, opener) if options.config is None else opener.config(options.config)
    checkpoint = Checkpoint(
        config=config,
        tensors=adapter.tensors,
        files=repository.files,
        name=repository.name,
        hub_id=repository.hub_id,
        folder=repository.folder,
        inputs=tuple(path for used in opener.used for path in used.inputs()),
        identity=opener.identity(config),
        float_type=float_type_of(adapter.tensors, {}),
        repositories=(repository,),
    )
    return checkpoint, adapter


def _named_base(adapter: Adapter, opener: Opener) -> dict[str, Any]:
    base, revision = map(adapter.settings.get, ("base_model_name_or_path", "revision"))
    advice = "give the base's folder or hub id with --base; only its config.json is read"
    if not base or not isinstance(base, str):
        raise SourceError(f"the adapter {adapter.where} does not name its base model; {advice}")
    try:
        return opener.config(
            base, revision if isinstance(revision, str) and not os.path.isdir(base) else None
        )
    except SourceError as error:
        raise SourceError(f"cannot read the adapter's base {base:.200}; {advice}", *error.problems) from None


def refuse(adapter: Adapter, what: str) -> NoReturn:
    raise UnsupportedError(
        f"the adapter {adapter.where} {what}, which llama.cpp cannot apply from an adapter file. "
        f"Merge it into the model instead: convert_hf_to_gguf BASE --lora {adapter.where}"
    )


class _Zeros(Stored):
    dtype = "f32"

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape

    def read(self, start: int, stop: int, scratch: Scratch) -> Floats:
        return np.zeros((stop - start, self.shape[-1]), np.float32)


def patches_of(
    adapter: Adapter, shapes: Mapping[str, tuple[int, ...]], model_type: object, ctx: Context
) -> Patches:
    """What the adapter adds to a base whose tensors have these shapes. It may do nothing else."""
    if adapter.settings.get("use_dora") or any("lora_magnitude_vector" in name for name in adapter.tensors):
        refuse(adapter, "uses DoRA")
    own = {name: tensor for name, tensor in adapter.tensors.items() if not re.match(TOWERS, name)}
    if adapter.tensors and not own:
        raise UnsupportedError(f"{adapter.where} adapts only a vision or audio tower, and llama.cpp cannot")
    if left := len(adapter.tensors) - len(own):
        ctx.note(
            f"left out {left} tensors for the vision or audio tower, which llama.cpp cannot adapt. "
            "Answers about images will differ from PEFT's, unless you merge the adapter with --lora"
        )
    # "all-linear" gives an encoder's pooler factors too, though its vectors do not pass through that.
    if not any(map(_POOLER.search, shapes)):
        own = {name: tensor for name, tensor in own.items() if not _POOLER.search(name)}
    base = Base({name: _Zeros(shape) for name, shape in shapes.items()})
    changes = changes_of(replace(adapter, tensors=own), base.sides, model_type)
    _refuse_whole_tensors(adapter, changes, base)
    if Place(HEAD) not in base.names and (tables := list(filter(is_vocabulary, changes.updates))):
        refuse(adapter, f"changes {listed(tables)} of a model whose embedding and head are tied")
    for name, update in changes.updates.items():
        base.add(name, update)
    base.check(adapter, *_layers_beyond(adapter, changes, base))
    return base.patches


def _refuse_whole_tensors(adapter: Adapter, changes: Changes, base: Base) -> None:
    if changes.token_rows:
        refuse(adapter, "trains single tokens (trainable_token_indices)")
    for name, tensor in changes.replacements.items():
        held = base.names.get(place_of(name))
        shape = base.tensors[held].shape if held else tensor.shape
        if is_vocabulary(name) and shape != tensor.shape and shape[1:] == tensor.shape[1:]:
            refuse(adapter, f"resizes the vocabulary from {shape[0]} to {tensor.shape[0]} tokens")
    # PEFT saves the frozen table beside the factors of an embedding or a head.
    if whole := [
        name for name in changes.replacements if not (is_vocabulary(name) and name in changes.updates)
    ]:
        refuse(adapter, f"replaces whole tensors ({listed(whole)})")


def _layers_beyond(adapter: Adapter, changes: Changes, base: Base) -> list[str]:
    """The factors of a shallower model of the same width fit, but its targets' later layers have none."""
    layers = [int(found[1]) for name in changes.updates if (found := _LAYER.search(name))]
    if not layers or any(adapter.settings.get(key) not in (None, []) for key in _NARROWING):
        return []
    last, targets = max(layers), tuple(f".{name}.weight" for name in adapter.names_in("target_modules"))
    later = (place.name for place in base.names if place.name.endswith(targets))
    name = next((name for name in later if (found := _LAYER.search(name)) and int(found[1]) > last), None)
    return [f"the adapter ends at layer {last}, and its target_modules also name {name}"] if name else []
