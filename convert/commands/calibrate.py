"""An importance matrix in llama.cpp's format, with data for every expert."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ggufsmith.base import atomic
from ggufsmith.base.progress import Progress, ProgressCallback
from ggufsmith.calibration import coverage
from ggufsmith.calibration.coverage import ExpertCoverage
from ggufsmith.calibration.settings import DEFAULT_CONTEXT, CalibrationSettings
from ggufsmith.errors import UsageError
from ggufsmith.model.importance import write_imatrix
from ggufsmith.model.loading import load_model
from ggufsmith.planning.tensor_types import model_count
from ggufsmith.runner.text import require_runnable

if TYPE_CHECKING:
    from ggufsmith.runner.layer_stream import LayerStream

_Entries = dict[str, tuple[NDArray[np.float32], NDArray[np.int64]]]


@dataclass(frozen=True)
class Calibration:
    """`tensors` are those with an entry in the file. `coverage` has an item for each layer with experts."""

    path: Path
    tokens: int
    tensors: tuple[str, ...]
    coverage: tuple[ExpertCoverage, ...]
    notes: tuple[str, ...]


def calibrate(
    source: Any,
    dest: str | os.PathLike[str],
    *,
    text: str | os.PathLike[str],
    tokens: int | None = None,
    context: int = DEFAULT_CONTEXT,
    expert_coverage: str = "auto",
    device: str = "cpu",
    config: Any = None,
    tokenizer: Any = None,
    lora: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    remote: bool = False,
    pre_tokenizer: str | None = None,
    threads: int | None = None,
    progress: ProgressCallback | None = None,
) -> Calibration:
    """Runs `text` through the model, and writes a file for `imatrix=` or `llama-quantize --imatrix`.

    `source` and the options that describe it are those of `convert`.
    """
    settings = CalibrationSettings(
        text=text, tokens=tokens, context=context, expert_coverage=expert_coverage, device=device
    )
    if threads is not None and threads < 1:
        raise UsageError(f"threads must be at least 1, not {threads}")
    path = atomic.landing_place(Path(dest))
    model = load_model(
        source,
        config=config,
        tokenizer=tokenizer,
        lora=lora,
        revision=revision,
        remote=remote,
        pre_tokenizer=pre_tokenizer,
        progress=progress,
    )
    require_runnable(model, text)
    atomic.refuse_inputs([path], [*model.inputs, Path(text)])
    atomic.require_space(
        path, sum(4 * view.size // view.shape[-2] for view in model.tensors.values() if len(view.shape) > 1)
    )
    from ggufsmith.calibration.session import Session, streaming
    from ggufsmith.runner.products import multiply

    notes: list[str] = []
    session = Session(model, settings, threads, progress, notes, multiply)
    ids = session.ids
    with streaming(session.skeleton, ids, threads, hessians=False) as stream:
        entries, counts = _gathered(stream, expert_coverage, progress)
    write_imatrix(path, entries, datasets=[Path(text).name], chunks=len(ids), chunk_size=ids.shape[1])
    # The first line only repeats `coverage`.
    notes += coverage.summary(counts)[1:]
    return Calibration(path, ids.size, tuple(entries), tuple(counts), tuple(notes))


def _gathered(
    stream: "LayerStream", mode: str, progress: ProgressCallback | None
) -> tuple[_Entries, list[ExpertCoverage]]:
    from ggufsmith.calibration.matrix_inputs import Wiring
    from ggufsmith.calibration.statistics import layer_statistics

    wiring, model = Wiring(stream.skeleton), stream.skeleton.model
    entries: _Entries = {}
    counts = []
    stages = len(stream.skeleton.layers) + 1
    for layer in range(stages):
        tally = coverage.Tally(model_count(model, "expert_count"))
        for statistic in layer_statistics(stream, wiring, mode, hessians=False):
            tally.count(statistic.feed.tensors[0], statistic.feed.matrix, statistic.routed, statistic.tokens)
            for name in statistic.feed.tensors:
                if name not in entries:
                    *stacked, _, columns = model.tensors[name].shape
                    matrices = math.prod(stacked)
                    entries[name] = np.zeros((matrices, columns), np.float32), np.zeros(matrices, np.int64)
                sums, seen = entries[name]
                sums[statistic.feed.matrix], seen[statistic.feed.matrix] = statistic.moments, statistic.tokens
        counts += tally.result(layer)
        if progress:
            progress(Progress("calibrating", layer + 1, stages, "layers"))
    return entries, counts
