"""The exact check of a file that our own encoders wrote: packing its source again gives the same bytes.

At one or two bits the rounding error hides slight damage from any bound that other encoders must pass too.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggufsmith.archs.view import Source
from ggufsmith.base.context import Context
from ggufsmith.base.options import PathLike
from ggufsmith.commands.verify.blocks import Place, Tally
from ggufsmith.errors import UsageError, WeightError
from ggufsmith.gguf_io import keys
from ggufsmith.gguf_io.header import MetaValue
from ggufsmith.model import sharding
from ggufsmith.model.importance import Importance, load_importance
from ggufsmith.model.loading import Model
from ggufsmith.planning.tensor_types import is_stored_as
from ggufsmith.planning.work import ColumnWeights
from ggufsmith.quant import codec, formats
from ggufsmith.source.gguf_file import GgufFile
from ggufsmith.source.lora.updates import MergedTensor
from ggufsmith.source.view_reading import Box

_IMATRIX_NAME = "quantize.imatrix.file"
# A LoRA's sum may be taken in another order, which tips a tie in the odd block.
_TIPPED_SHARE = 1 / 64


@dataclass(frozen=True)
class Repacking:
    """How one tensor is packed again."""

    type: str
    weights: ColumnWeights | None
    # How many blocks of a matrix may differ.
    allowed: int

    def compare(self, blocks: NDArray[np.uint8], source: NDArray[Any], box: Box) -> Tally:
        """The blocks of a tile that are not what the encoder gives."""
        entry = formats.FORMATS[self.type]
        importance = None if self.weights is None else self.weights.of(box)

        def unlike(keep_grid: bool) -> NDArray[np.bool_]:
            try:
                differing = blocks != codec.pack(source, self.type, importance, keep_grid)
            except WeightError:
                differing = np.ones(blocks.shape, bool)
            return np.asarray(differing.reshape(len(blocks), -1, entry.block_bytes).any(axis=2))

        found = unlike(keep_grid=False)
        if self.type == "q4_0" and found.any():
            found &= unlike(keep_grid=True)
        if not found.any():
            return Tally()
        row, block = np.argwhere(found)[0].tolist()
        return Tally(bad_blocks=int(found.sum()), first_bad=Place(row, block * entry.block))


def repackings(
    opened: GgufFile, model: Model, imatrix: PathLike | None, ctx: Context
) -> dict[str, Repacking]:
    """For the tensors that an encoder rounded. `model` is whole, even if the file is a rank's."""
    if keys.ROUNDING in opened.metadata:
        raise UsageError(
            f"{opened.paths[0]} is calibrated, so it cannot be packed again. Leave out --repack."
        )
    importance = None if imatrix is None else load_importance(imatrix, model, ctx.muted())
    _require_same_importance(opened.metadata, importance, opened.paths[0])
    cuts = replace(model, tensors={name: Source(name, view.shape) for name, view in model.tensors.items()})
    if (rank := sharding.read_rank(opened.metadata, opened.paths[0])) is not None:
        cuts = sharding.rank_model(cuts, rank)
    found = {}
    for name, cut in cuts.tensors.items():
        type = opened.tensors[name].type if name in opened.tensors else None
        if type is None or type not in formats.KERNEL_TYPES or is_stored_as(model, name, type):
            continue
        weights = ColumnWeights(importance, cut) if importance and name in importance.entries else None
        merged = any(isinstance(model.stored[each], MergedTensor) for each in model.tensors[name].sources())
        count = math.prod(cut.shape[-2:]) // formats.FORMATS[type].block
        found[name] = Repacking(type, weights, math.ceil(count * _TIPPED_SHARE) if merged else 0)
    return found


def _require_same_importance(
    metadata: Mapping[str, MetaValue], importance: Importance | None, about: object
) -> None:
    name = metadata.get(_IMATRIX_NAME)
    if importance is None:
        if name is not None:
            raise UsageError(f"{about} was made with the importance matrix {name}. Give it with --imatrix.")
    elif name is None:
        raise UsageError(f"{about} was made without an importance matrix. Leave out --imatrix.")
    elif any(
        metadata.get(key) != value for key, value in importance.metadata.items() if key != _IMATRIX_NAME
    ):
        raise UsageError(
            f"{about} was not made by ggufsmith with all of {importance.path.name}. "
            f"Give --imatrix the one that it names, {name}, or leave out --repack."
        )
