"""An importance matrix, checked against a model: how much each column of each matrix counts."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggufsmith.base.context import Context
from ggufsmith.base.options import PathLike
from ggufsmith.base.wording import listed
from ggufsmith.errors import SourceError, UsageError
from ggufsmith.gguf_io.header import Metadata
from ggufsmith.gguf_io.imatrix_files import ImatrixFile, InputSquares, Run, open_imatrix
from ggufsmith.model.loading import Model
from ggufsmith.quant.tensor_names import EMBEDDING, HEAD, layer_of, role_of

# Matrices that multiply the same input, so that one's entry serves the other in a file fused differently.
_SAME_INPUT = (
    ("ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps"),
    ("attn_qkv", "attn_q", "attn_k", "attn_v"),
    ("attn_kv_b", "attn_v_b"),
)
_KEPT_TENSORS = 4
_ANOTHER_MODEL = "it was made for another model, so make one for this one with `ggufsmith calibrate`"


@dataclass
class Importance:
    """Reads a tensor's weights when they are asked for, and keeps the last few."""

    file: ImatrixFile
    # For each tensor of the model that has any: its entry, and (matrices, columns).
    entries: dict[str, tuple[InputSquares, tuple[int, int]]]
    metadata: Metadata
    _recent: dict[str, NDArray[np.float32]] = field(default_factory=dict, repr=False, compare=False)

    @property
    def path(self) -> Path:
        return self.file.path

    def weights(self, name: str) -> NDArray[np.float32] | None:
        """Mean squared inputs as [matrices, columns], which the caller must not change."""
        if name not in self.entries:
            return None
        recent = self._recent
        if name not in recent:
            means, seen = _means(self.file, name, *self.entries[name])
            # Replaced and never changed, as other threads are reading it.
            recent = dict(list(recent.items())[1 - _KEPT_TENSORS :]) | {name: _filled(name, means, seen)}
            self._recent = recent
        return recent[name]

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_recent": {}}


def with_importance(
    model: Model, path: PathLike | None, ctx: Context, **selection: Sequence[str]
) -> tuple[Model, Importance | None]:
    """The model with the keys that record an importance matrix, and that matrix, if there is one."""
    if path is None:
        return model, None
    importance = load_importance(path, model, ctx, **selection)
    return replace(model, metadata=model.metadata | importance.metadata), importance


def load_importance(
    path: PathLike,
    model: Model,
    ctx: Context,
    *,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
) -> Importance:
    """`include` and `exclude` are parts of tensor names, as in llama-quantize."""
    file = open_imatrix(Path(path).absolute())
    protected = model.protected_types()
    shapes = {
        name: (math.prod(view.shape[:-2]), view.shape[-1])
        for name, view in model.tensors.items()
        if name not in protected
    }
    found = {name: entry for name in shapes if (entry := _entry_for(name, file, model))}
    if problems := list(_mismatches(file, model, found, shapes)):
        raise SourceError(f"{file.path}: {listed(problems)}; {_ANOTHER_MODEL}")

    entries, starved = {}, {}
    for name in _selected(list(found), include, exclude):
        _, seen = _means(file, name, found[name], shapes[name])
        if seen.any():
            entries[name] = found[name], shapes[name]
        if not seen.all():
            starved[name] = np.flatnonzero(~seen)
    if starved:
        name, experts = next(iter(starved.items()))
        ctx.note(
            f"{file.path.name} has no data for {sum(map(len, starved.values()))} expert matrices in "
            f"{len(starved)} tensors (such as {name}, expert {listed(experts.tolist(), 8)}), "
            "which get default weights; `ggufsmith calibrate` reaches every expert"
        )
    # llama-imatrix leaves out the embedding and the head.
    if absent := [name for name in shapes if name not in found and layer_of(name) >= 0]:
        ctx.note(f"{file.path.name} has no entry for {listed(absent)}; they go unweighted")
    return Importance(file, entries, _metadata(file, len(entries)))


def _stand_ins(name: str) -> list[str]:
    """The name, then those of matrices with the same input."""
    prefix, _, part = name.removesuffix(".weight").rpartition(".")
    group = next((group for group in _SAME_INPUT if part in group), ())
    return [name, *(f"{prefix}.{other}.weight" for other in group)]


def _entry_for(name: str, file: ImatrixFile, model: Model) -> InputSquares | None:
    candidates = _stand_ins(name)
    if name == EMBEDDING:
        # Looking a row up has no input. Only as a tied head is the embedding multiplied.
        candidates = [] if HEAD in model.tensors else [name, HEAD]
    elif name.endswith("attn_v_b.weight"):
        candidates = [name]
    return next((file.entries[other] for other in candidates if other in file.entries), None)


def _mismatches(
    file: ImatrixFile, model: Model, found: Mapping[str, InputSquares], shapes: Mapping[str, tuple[int, int]]
) -> Iterator[str]:
    for name, entry in found.items():
        if entry.sums.length != math.prod(shapes[name]):
            matrices, columns = shapes[name]
            yield f"{name} has {entry.sums.length} values there, where the model has {matrices} x {columns}"
    layers = model.count("block_count")
    for name in file.entries:
        dropped = layers <= layer_of(name) < layers + file.extra_layers
        known = any(other in model.tensors for other in _stand_ins(name))
        if not (known or dropped or role_of(name) in ("head", "embedding")):
            yield f"it has {name}, which the model lacks"
    if not found:
        yield "it has none of the model's matrices"
    deepest = max(map(layer_of, found), default=-1)
    first_is_whole = deepest >= 0 and all(name in found for name in shapes if layer_of(name) == 0)
    own_layers = layers - model.count("nextn_predict_layers")
    if first_is_whole and deepest + 1 < own_layers:
        yield f"it has {deepest + 1} layers, where the model has {own_layers}"


def _selected(names: list[str], include: Sequence[str], exclude: Sequence[str]) -> list[str]:
    if include and exclude:
        raise UsageError("give either --include-weights or --exclude-weights, not both")
    if idle := [part for part in (*include, *exclude) if not any(part in name for name in names)]:
        raise UsageError(*(f"no entry of the importance matrix has {part!r} in its name" for part in idle))
    if include:
        return [name for name in names if any(part in name for part in include)]
    return [name for name in names if not any(part in name for part in exclude)]


def _means(
    file: ImatrixFile, name: str, entry: InputSquares, shape: tuple[int, int]
) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
    """Mean squared inputs, and which of the matrices saw any."""
    sums = file.read(entry.sums).reshape(shape)
    counts = (
        file.read(entry.counts) if isinstance(entry.counts, Run) else np.array([entry.counts], np.float32)
    )
    if counts.size not in (1, shape[0]):
        raise SourceError(f"{file.path}: {name} has {counts.size} matrices, not {shape[0]}; {_ANOTHER_MODEL}")
    with np.errstate(all="ignore"):
        means = np.divide(sums, np.where(counts > 0, counts, 1)[:, None], out=sums)
    if not all(np.isfinite(values).all() and values.min() >= 0 for values in (means, counts)):
        raise SourceError(
            f"{file.path}: the entry for {name} has non-finite or negative values. The model's activations "
            "may have overflowed; make it again from a bf16 or f32 model"
        )
    seen = (counts > 0) & means.any(axis=1)
    if not isinstance(entry.counts, Run) and shape[0] > 1:
        # The legacy form marks an expert without data by a row of ones.
        seen &= (means != 1).any(axis=1)
    return means, np.asarray(seen)


def _filled(name: str, means: NDArray[np.float32], seen: NDArray[np.bool_]) -> NDArray[np.float32]:
    if not seen.all():
        # All experts read the same hidden state, so the others are a guide. Their inner units are unrelated.
        shares_input = re.search(r"ffn_(gate|up|gate_up)_exps", name)
        means[~seen] = means[seen].mean(axis=0, dtype=np.float64) if shares_input else 1
    return means


def _metadata(file: ImatrixFile, entries: int) -> Metadata:
    """The keys that llama-quantize writes. Only files' names, lest a published model show local paths."""
    metadata: Metadata = {"quantize.imatrix.file": file.path.name}
    if file.dataset:
        metadata["quantize.imatrix.dataset"] = re.split(r"[/\\]", file.dataset)[-1]
    metadata["quantize.imatrix.entries_count"] = entries
    if file.chunks:
        metadata["quantize.imatrix.chunks_count"] = file.chunks
    return metadata
