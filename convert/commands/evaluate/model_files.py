"""The models among the files that a pattern such as `*.gguf` names."""

from collections.abc import Sequence
from pathlib import Path

from ggufsmith.base.context import Context
from ggufsmith.base.options import PathLike
from ggufsmith.errors import SourceError
from ggufsmith.model.file_kinds import other_than_model
from ggufsmith.source.gguf_file import GgufFile, open_gguf


def open_models(paths: Sequence[PathLike], ctx: Context) -> list[GgufFile]:
    """A split model counts once, however many of its parts are named."""
    models, passed = [], []
    other_parts: set[Path] = set()
    for path in map(Path, paths):
        if path.resolve() in other_parts:
            continue
        file = open_gguf(path)
        other_parts |= {part.resolve() for part in file.paths} - {path.resolve()}
        if companion := other_than_model(file.metadata, file.tensors):
            passed.append(f"{path} is {companion}, not a model")
        elif not file.tensors:
            passed.append(f"{path} holds no tensors")
        else:
            models.append(file)
    if not models:
        raise SourceError(*(f"{cause}, so it cannot be run." for cause in passed))
    ctx.note(*(f"{cause}, so it is passed over." for cause in passed))
    return models
