"""Starts a stream of layers on as many threads as the memory allows."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from numpy.typing import NDArray

from ggufsmith.base import system
from ggufsmith.base.context import Context
from ggufsmith.base.sizes import format_size
from ggufsmith.errors import OutputError
from ggufsmith.runner.layer_stream import LayerStream
from ggufsmith.runner.routed_experts import routed_experts
from ggufsmith.runner.skeleton import Skeleton
from ggufsmith.runner.torch_threads import workers

# A layer's input, attention output, the experts' input and output, and its own output.
_HIDDEN_COPIES = 5
_TOKENS_IN_FLIGHT = 2048


@contextmanager
def streaming(
    skeleton: Skeleton, ids: NDArray[np.int64], ctx: Context, *, hessians: bool
) -> Iterator[LayerStream]:
    affordable = require_memory(skeleton, ids.size, hessians=hessians)
    with workers(min(ctx.thread_count, affordable or ctx.thread_count)) as pool:
        yield LayerStream(skeleton, ids, pool)


def require_memory(skeleton: Skeleton, tokens: int, *, hessians: bool) -> int | None:
    """How many threads the free memory allows, if that is known. Refuses if it is none."""
    device = skeleton.device
    shared, per_thread = _memory_needed(skeleton, tokens, hessians=hessians)
    free = free_memory(device)
    if free is not None and shared + per_thread > free:
        raise OutputError(
            f"one layer with {tokens:,} tokens needs about {format_size(shared + per_thread)} on {device}, "
            f"and {format_size(free)} is free; use fewer tokens or a larger machine"
        )
    return None if free is None else (free - shared) // per_thread


def free_memory(device: torch.device) -> int | None:
    if device.type != "cuda":
        return system.available_memory()
    # The driver counts as used the blocks that torch has freed and keeps for its next tensors.
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(torch.cuda.mem_get_info(device)[0] + cached)


def _memory_needed(skeleton: Skeleton, tokens: int, *, hessians: bool) -> tuple[int, int]:
    """Estimated bytes for the largest layer: those that all threads share, and those of each."""
    shared = per_thread = 0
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
        per_thread = max(per_thread, 3 * expert + 3 * square + 4 * _TOKENS_IN_FLIGHT * widest)
    return 4 * (shared + _HIDDEN_COPIES * tokens * hidden), 4 * per_thread
