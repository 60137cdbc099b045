"""From a GGUF file's header back to an architecture and a config that declare the same file."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ggufsmith.archs import registry
from ggufsmith.archs.config import PROJECTOR_ARCHITECTURE, shown
from ggufsmith.archs.declaration import Architecture, Declared, declare
from ggufsmith.archs.facts import FileFacts, TensorReader, plain
from ggufsmith.archs.tensor_usage import Shapes
from ggufsmith.errors import GgufsmithError, SourceError, UnsupportedError, cut_short

_SHOWN = 10


def declare_like(architecture: Architecture, config: Mapping[str, Any], gguf_shapes: Shapes) -> Declared:
    """Declares the published layout, with the experts fused if the file has them so."""
    fused = any(name.endswith(".ffn_gate_up_exps.weight") for name in gguf_shapes)
    return declare(architecture, config, None, fuse_gate_up=fused)


def recover(
    metadata: Mapping[str, Any], gguf_shapes: Shapes, read: TensorReader | None = None
) -> tuple[Architecture, dict[str, Any], list[str]]:
    """The architecture, its config, and what the config could not be given.

    `read` gives a small tensor's values by name. Some rope scalings are recorded nowhere else.
    """
    name = metadata.get("general.architecture")
    if isinstance(name, str) and name == PROJECTOR_ARCHITECTURE:
        raise UnsupportedError("a projector is only part of a checkpoint, and cannot be restored")
    candidates = list(registry.named(name))
    if not candidates:
        raise UnsupportedError(f"the architecture {shown(name)} is not one that can be restored")
    failures: list[GgufsmithError] = []
    fitting = []
    for known in candidates:
        try:
            fitting.append(_recover_as(known, FileFacts(str(name), metadata, gguf_shapes, read)))
        except GgufsmithError as failure:
            failures.append(failure)
    if not fitting:
        raise min(failures, key=lambda failure: len(failure.args))
    return min(fitting, key=lambda recovered: len(recovered[2]))


def _recover_as(known: Architecture, file: FileFacts) -> tuple[Architecture, dict[str, Any], list[str]]:
    config: dict[str, Any] = {"architectures": [known.classes[0]], "model_type": known.model_types[0]}
    try:
        for setting in known.settings:
            setting.recover(file, config)
    except (TypeError, ValueError, ArithmeticError, LookupError) as error:
        raise SourceError(
            f"the file's {known.name}.* keys are incomplete or of the wrong types ({error})"
        ) from None
    try:
        declared = declare_like(known, config, file.shapes)
    except GgufsmithError as failure:
        reworded = (str(problem).replace("config.json", "the file's metadata") for problem in failure.args)
        raise type(failure)(*reworded) from None
    if problems := _tensor_problems(declared, file.shapes):
        raise SourceError(*cut_short(problems, _SHOWN))
    return known, config, file.lost + _lost_keys(declared, file)


def _tensor_problems(declared: Declared, shapes: Shapes) -> list[str]:
    problems = [
        f"tensor {name} has no place in a {declared.architecture} checkpoint"
        for name in shapes
        if name not in declared.tensors
    ]
    for name, view in declared.tensors.items():
        if name not in shapes:
            problems.append(f"tensor {name} is missing")
        elif significant_axes(shapes[name]) != significant_axes(view.shape):
            problems.append(f"tensor {name} has shape {list(shapes[name])}, not {list(view.shape)}")
    return problems


def significant_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    """ggml drops leading axes of length 1 when it writes a file."""
    return tuple(shape[next((axis for axis, size in enumerate(shape) if size != 1), len(shape)) :])


def _same(ours: Any, theirs: Any) -> bool:
    ours, theirs = plain(ours), plain(theirs)
    if isinstance(ours, float) and isinstance(theirs, float):
        return bool(np.isclose(ours, theirs, rtol=1e-6, atol=0))
    return bool(ours == theirs)


def _lost_keys(declared: Declared, file: FileFacts) -> list[str]:
    return [
        f"{key} = {shown(plain(value))} has no place in config.json"
        for key, value in file.metadata.items()
        if key.startswith(f"{file.architecture}.") and not _same(declared.metadata.get(key), value)
    ]
