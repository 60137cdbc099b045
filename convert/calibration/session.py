"""What every pass over a text starts with: the checks that can be made early, the tokens and the threads."""

import hashlib
import importlib.metadata
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from numpy.typing import NDArray

from ggufsmith.base import system
from ggufsmith.base.progress import ProgressCallback
from ggufsmith.base.sizes import format_size
from ggufsmith.calibration.sensitivity import Surveyor, surveyed_chunks
from ggufsmith.calibration.settings import CalibrationSettings
from ggufsmith.calibration.store import Store, Survey
from ggufsmith.errors import OutputError
from ggufsmith.model.loading import Model
from ggufsmith.planning.tensor_types import model_count
from ggufsmith.runner.layer_stream import LayerStream
from ggufsmith.runner.products import Multiply, multiply_roughly
from ggufsmith.runner.routed_experts import routed_experts
from ggufsmith.runner.skeleton import Skeleton
from ggufsmith.runner.text import load_tokens, tokenizer_files_of
from ggufsmith.runner.torch_threads import workers

# A layer's input, attention output, the experts' input and output, and its own output.
_HIDDEN_COPIES = 5
_TOKENS_IN_FLIGHT = 2048


class Session:
    def __init__(
        self,
        model: Model,
        settings: CalibrationSettings,
        threads: int | None,
        progress: ProgressCallback | None,
        notes: list[str],
        product: Multiply = multiply_roughly,
    ) -> None:
        self.settings = settings
        self.notes = notes
        self.report = progress or (lambda _: None)
        context = min(settings.context, model_count(model, "context_length") or settings.context)
        files = tokenizer_files_of(model)
        self.ids = load_tokens(settings.text, files, tokens=settings.tokens, context=context, notes=notes)
        self.skeleton = Skeleton(model, settings.device, product)
        self.threads = threads

    def fingerprint(self, *more: object) -> str:
        """Changes with anything that results depend on, and every time for a source that cannot be told."""
        versions = [importlib.metadata.version(package) for package in ("ggufsmith", "torch", "transformers")]
        model = self.skeleton.model
        source = model.identity or secrets.token_hex()
        facts = (source, list(model.tensors), versions, self.settings.device, self.ids.shape, more)
        return hashlib.sha256(repr(facts).encode() + self.ids.tobytes()).hexdigest()

    def survey(self, store: Store, types: Sequence[str] = ()) -> Survey:
        """Runs the pass with gradients, unless the store has its results with costs for these types."""
        fingerprint = self.fingerprint()
        survey = store.survey(fingerprint, len(self.skeleton.layers))
        if survey is None or not set(types) <= set(survey.types):
            survey = Survey(fingerprint, list(types))
            with streaming(self.skeleton, surveyed_chunks(self.ids), self.threads, hessians=True) as stream:
                Surveyor(stream, store, types).run(survey, self.report)
            store.write(survey)
        return survey


@contextmanager
def streaming(
    skeleton: Skeleton, ids: NDArray[np.int64], threads: int | None, *, hessians: bool
) -> Iterator[LayerStream]:
    affordable = require_memory(skeleton, ids.size, hessians=hessians)
    count = threads or system.usable_cores()
    with workers(min(count, affordable or count)) as pool:
        yield LayerStream(skeleton, ids, pool)


def require_memory(skeleton: Skeleton, tokens: int, *, hessians: bool) -> int | None:
    """How many threads the free memory allows, if that is known. Refuses if it is none."""
    device = skeleton.device
    shared, a_thread = _memory_needed(skeleton, tokens, hessians=hessians)
    free = int(torch.cuda.mem_get_info(device)[0]) if device.type == "cuda" else system.available_memory()
    if free is not None and shared + a_thread > free:
        raise OutputError(
            f"one layer with {tokens:,} tokens needs about {format_size(shared + a_thread)} on {device}, "
            f"and {format_size(free)} is free; use fewer tokens or a larger machine"
        )
    return None if free is None else (free - shared) // a_thread


def _memory_needed(skeleton: Skeleton, tokens: int, *, hessians: bool) -> tuple[int, int]:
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
