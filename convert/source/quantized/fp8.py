"""FP8 with a scale for each block, row or tensor, as DeepSeek, AutoFP8, FBGEMM and ModelOpt store it."""

from collections.abc import Mapping
from typing import Any

from ggufsmith.errors import SourceError
from ggufsmith.source.elements import FP8
from ggufsmith.source.quantized.scaled import Block, ScaledTensor, take_grid
from ggufsmith.source.quantized.weight_parts import AGAIN, Parts, is_block
from ggufsmith.source.stored import Stored

# Both multiply, despite the first one's name.
_SCALES = ("_scale_inv", "_scale")
_USUAL_BLOCK = [128, 128]


def decode_fp8(tensors: dict[str, Stored], settings: Mapping[str, Any], *other_blocks: Block) -> None:
    block = settings.get("weight_block_size") or _USUAL_BLOCK
    if not is_block(block):
        raise SourceError(f"weight_block_size in the config is {block!r:.60}, not two counts; {AGAIN}")
    stated = [(block[0], block[1]), *other_blocks]
    for name in [name for name, weight in tensors.items() if weight.dtype in FP8]:
        parts = Parts(tensors, name)
        if name in tensors and (suffix := next(filter(parts.has, _SCALES), None)):
            weight = tensors[name]
            tensors[name] = ScaledTensor(
                weight, take_grid(parts, suffix, weight.shape, stated, of_exponents=True)
            )
