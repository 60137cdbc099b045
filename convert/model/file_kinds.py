"""Which of a checkpoint's files a GGUF file is."""

from collections.abc import Collection, Mapping

import numpy as np

from ggufsmith.archs.config import PROJECTOR_ARCHITECTURE
from ggufsmith.archs.declaration import GENERAL_TYPES, FileKind
from ggufsmith.archs.modules import POOLING_KEY
from ggufsmith.gguf_io.header import MetaValue


def gives_embeddings(metadata: Mapping[str, MetaValue]) -> bool:
    """Whether the file is an encoder, or a decoder whose output is pooled."""
    name = metadata.get("general.architecture")
    return f"{name}.{POOLING_KEY}" in metadata or not np.all(metadata.get(f"{name}.attention.causal", True))


def kind_of(metadata: Mapping[str, MetaValue], tensors: Collection[str]) -> FileKind | None:
    """None for the model itself. A draft has the model's keys, but of its layers only the last ones."""
    for kind, general_type in GENERAL_TYPES.items():
        if str(metadata.get("general.type")) == general_type:
            return kind
    if str(metadata.get("general.architecture")) == PROJECTOR_ARCHITECTURE:
        # Older projectors state no type.
        return "projector"
    has_first_layer = any(name.startswith("blk.0.") for name in tensors)
    return "draft" if not has_first_layer and any(".nextn." in name for name in tensors) else None


def other_than_model(metadata: Mapping[str, MetaValue], tensors: Collection[str]) -> str | None:
    """What a message calls a file that cannot be run alone."""
    if str(metadata.get("general.type")) == "imatrix":
        return "an importance matrix"
    kind = kind_of(metadata, tensors)
    return "an adapter" if kind == "adapter" else kind and f"a {kind}"
