"""What every pass over a text starts with: the checks that can be made early, the tokens and the threads."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ggufsmith import system
from ggufsmith.calibration.experts import routed_experts
from ggufsmith.calibration.live import LayerStream
from ggufsmith.calibration.settings import CalibrationSettings
from ggufsmith.calibration.skeleton import Skeleton
from ggufsmith.calibration.text import load_tokens
from ggufsmith.calibration.workers import workers
from ggufsmith.choosing import model_count
from ggufsmith.errors import OutputError
from ggufsmith.model import Model
from ggufsmith.units import format_size

# A layer's input, attention output, the experts' input and output, and its own output.
_HIDDEN_COPIES = 5
_TOKENS_IN_FLIGHT = 2048


def calibration_tokens(model: Model, settings: CalibrationSettings, notes: list[str]) -> NDArray[np.int64]:
    assert model.checkpoint is not None
    context = min(settings.context, model_count(model, "context_length") or settings.context)
    return load_tokens(
        settings.text, model.checkpoint.files, tokens=settings.tokens, context=context, notes=notes
    )


@contextmanager
def streaming(
    skeleton: Skeleton, ids: NDArray[np.int64], threads: int | None, *, hessians: bool
) -> Iterator[LayerStream]:
    """Uses fewer threads than asked for if the memory is short, and refuses if one is too many."""
    shared, a_thread = memory_needed(skeleton, ids.size, hessians=hessians)
    count = threads or system.usable_cores()
    if (free := _free_memory(skeleton.device)) is not None:
        if shared + a_thread > free:
            raise OutputError(
                f"one layer with {ids.size:,} tokens needs about {format_size(shared + a_thread)} on "
                f"{skeleton.device}, and {format_size(free)} is free; use fewer tokens or a larger machine"
            )
        count = min(count, (free - shared) // a_thread)
    with workers(count) as pool:
        yield LayerStream(skeleton, ids, pool)


def memory_needed(skeleton: Skeleton, tokens: int, *, hessians: bool) -> tuple[int, int]:
    """Estimated bytes for the largest layer: those that all threads share, and those of each."""
    shared = a_thread = 0
    hidden = skeleton.views[skeleton.weight_name(skeleton.embedding)].shape[1]
    for layer in skeleton.layers:
        experts = routed_experts(skeleton, layer)
        names = set(skeleton.names_in(layer))
        routed = set(experts.names if experts else ())
        tensors = {tensor for name in names for tensor in skeleton.targets[name]}
        widest = max(skeleton.tensors[tensor].shape[-1] for tensor in tensors)
        square = widest**2 if hessians else 0
        expert = sum(skeleton.views[name].size for name in routed) // (experts.count if experts else 1)
        shared = max(shared, sum(skeleton.views[name].size for name in names - routed) + 2 * square)
        a_thread = max(a_thread, 3 * expert + 3 * square + 4 * _TOKENS_IN_FLIGHT * widest)
    return 4 * (shared + _HIDDEN_COPIES * tokens * hidden), 4 * a_thread


def _free_memory(device: Any) -> int | None:
    return int(torch.cuda.mem_get_info(device)[0]) if device.type == "cuda" else system.available_memory()
