"""FP8 as DeepSeek, MiniMax, Mistral, AutoFP8, FBGEMM, ModelOpt and Quark store it."""

from collections.abc import Mapping
from typing import Any

from ggufsmith.errors import SourceError
from ggufsmith.source.elements import FP8
from ggufsmith.source.quantized.parts import AGAIN, Parts, is_count
from ggufsmith.source.quantized.scaled import ScaledTensor, take_grid
from ggufsmith.source.stored import Stored

# Both multiply, despite the first one's name.
_SCALES = ("_scale_inv", "_scale")


def decode_fp8(tensors: dict[str, Stored], settings: Mapping[str, Any]) -> None:
    block = settings.get("weight_block_size")
    if block is not None and not (isinstance(block, list) and len(block) == 2 and all(map(is_count, block))):
        raise SourceError(f"weight_block_size in the config is {block!r:.60}, not two counts; {AGAIN}")
    stated = [(block[0], block[1])] if block else []
    for name, weight in list(tensors.items()):
        if weight.dtype not in FP8 or name not in tensors:
            continue
        parts = Parts(tensors, name)
        suffix = next(filter(parts.has, _SCALES), None)
        if suffix is not None:
            tensors[name] = ScaledTensor(weight, take_grid(parts, suffix, weight.shape, stated))
