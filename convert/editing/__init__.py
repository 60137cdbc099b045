"""Changes a GGUF file's metadata and leaves its tensors' bytes as they are."""

from ggufsmith.editing.changes import MetadataChange
from ggufsmith.editing.rewriting import EditResult, edit

__all__ = ["EditResult", "MetadataChange", "edit"]
