"""A model as GGUF sees it, before types and files are chosen."""

import contextlib
import gc
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ggufsmith.archs import registry
from ggufsmith.archs.config import untied
from ggufsmith.archs.declaration import Declared, declare
from ggufsmith.archs.view import View
from ggufsmith.base.context import Context
from ggufsmith.base.progress import ProgressCallback
from ggufsmith.errors import GgufsmithError, SourceError
from ggufsmith.gguf_io.header import MetaValue
from ggufsmith.model import card
from ggufsmith.source import view_reading
from ggufsmith.source.checkpoint import Checkpoint, open_checkpoint
from ggufsmith.source.stored import Stored
from ggufsmith.vocab.build import keep_name_loadable, vocabulary_metadata


@dataclass(frozen=True)
class Model:
    """Metadata, and each GGUF tensor as a view of `stored`.

    The metadata lacks the keys that depend on the output: its type, layout and split.
    """

    architecture: str
    metadata: dict[str, MetaValue]
    tensors: dict[str, View]
    stored: Mapping[str, Stored]
    notes: tuple[str, ...] = ()
    declared: Declared | None = None
    checkpoint: Checkpoint | None = None
    # The files that an output must not replace.
    inputs: tuple[Path, ...] = ()
    # Changes when the source does. Empty when that cannot be told, which rules out resuming.
    identity: str = ""
    # Tensors that must begin a new split, to keep the cuts of a split source.
    split_starts: frozenset[str] = frozenset()


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Headers and vocabularies are millions of small objects without cycles, not worth scanning."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_collector_paused()
def load_model(
    source: Any,
    *,
    config: Any = None,
    tokenizer: Any = None,
    lora: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    remote: bool = False,
    pre_tokenizer: str | None = None,
    model_name: str | None = None,
    metadata: str | os.PathLike[str] | None = None,
    vocab_only: bool = False,
    mtp: bool = True,
    fuse_gate_up_exps: bool = False,
    for_sizes: bool = False,
    progress: ProgressCallback | None = None,
) -> Model:
    """Reads a checkpoint's headers and small files, and raises all that is wrong with them together."""
    notes: list[str] = []
    ctx = Context(on_note=notes.append)
    checkpoint = open_checkpoint(
        source,
        config=config,
        tokenizer=tokenizer,
        lora=lora,
        revision=revision,
        remote=remote,
        weights=not vocab_only,
        notes=notes,
        progress=progress,
    )
    shapes = None if vocab_only else {name: tensor.shape for name, tensor in checkpoint.tensors.items()}

    def vocabulary(declared: Declared) -> dict[str, MetaValue]:
        return vocabulary_metadata(
            checkpoint.files,
            checkpoint.config,
            vocab_size=declared.vocab_size,
            architecture=declared.architecture,
            pre_tokenizer=pre_tokenizer,
            ctx=ctx,
        )

    try:
        declared = declared_model(checkpoint.config, shapes, fuse_gate_up=fuse_gate_up_exps, mtp=mtp)
    except SourceError as error:
        # The tensors are wrong, but the config alone may be enough to check the tokenizer too.
        try:
            vocabulary(declared_model(checkpoint.config, None))
        except GgufsmithError as further:
            raise SourceError(*dict.fromkeys(error.problems + further.problems)) from None
        raise
    if shapes and declared.stored_tie:
        # As in transformers, a stored head is tied only if it equals the embedding.
        head, embedding = declared.stored_tie
        settled = checkpoint.config
        if view_reading.same_values(
            checkpoint.tensors[head], checkpoint.tensors[embedding], glance=for_sizes
        ):
            del shapes[head]
        else:
            settled = untied(settled)
            notes.append(f"The config ties {head} to {embedding}, but they differ, so both are kept.")
        declared = declared_model(settled, shapes, fuse_gate_up=fuse_gate_up_exps, mtp=mtp)
    notes += declared.notes
    tensors = {} if vocab_only else dict(declared.tensors)
    general = card.general_metadata(
        checkpoint.files,
        name=checkpoint.name,
        hub_id=checkpoint.hub_id,
        config=checkpoint.config,
        parameter_counts=_parameter_counts(tensors),
        model_name=model_name,
        overrides=None if metadata is None else Path(metadata),
        ctx=ctx,
    )
    keys = {"general.architecture": declared.architecture, **general, **declared.metadata}
    keys.update(vocabulary(declared))
    keep_name_loadable(keys, ctx)
    return Model(
        declared.architecture,
        keys,
        tensors,
        checkpoint.tensors,
        tuple(notes),
        declared,
        checkpoint,
        (*checkpoint.inputs, *([] if metadata is None else [Path(metadata)])),
        checkpoint.identity,
    )


def declared_model(
    config: Mapping[str, Any],
    shapes: Mapping[str, tuple[int, ...]] | None,
    *,
    fuse_gate_up: bool = False,
    mtp: bool = True,
) -> Declared:
    return declare(registry.find(config), config, shapes, fuse_gate_up=fuse_gate_up, mtp=mtp)


def _parameter_counts(tensors: Mapping[str, View]) -> tuple[int, int, int, int]:
    """All parameters, those outside the routed experts, those of one expert, and the number of experts."""
    stacks = [view.shape for name, view in tensors.items() if name.endswith("_exps.weight")]
    total = sum(view.size for view in tensors.values())
    experts = sum(shape[0] for shape in stacks) // max(1, len(stacks))
    return total, total - sum(map(math.prod, stacks)), sum(math.prod(shape[1:]) for shape in stacks), experts
