"""A calibrated conversion's first half: the model, with its matrices rounded by error feedback."""

import hashlib
import importlib.metadata
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ggufsmith.archs.view import Source
from ggufsmith.calibration import coverage
from ggufsmith.calibration.settings import CalibrationSettings
from ggufsmith.calibration.solving import SOLVED_TYPES, head_of
from ggufsmith.calibration.text import require_runnable
from ggufsmith.check.bounds import ROUNDING_KEY, Rounding
from ggufsmith.errors import UsageError
from ggufsmith.model import Model
from ggufsmith.output import atomic
from ggufsmith.progress import Progress, ProgressCallback
from ggufsmith.quant.recipes.rules import layer_of


def calibrated_together(
    model: Model,
    choices: Sequence[Mapping[str, str]],
    settings: CalibrationSettings,
    workdir: Path,
    *,
    threads: int | None = None,
    solve_map: Any = None,
    progress: ProgressCallback | None = None,
    notes: list[str],
) -> list[Model]:
    """A model for each choice of types, from one pass. Their solved tensors are read from `workdir`."""
    wanted = _wanted(model, choices)
    require_runnable(model, settings.text)
    from ggufsmith.calibration.rounding import Rounder
    from ggufsmith.calibration.session import calibration_tokens, streaming
    from ggufsmith.calibration.skeleton import Skeleton
    from ggufsmith.calibration.store import Store

    ids = calibration_tokens(model, settings, notes)
    skeleton = Skeleton(model, settings.device)
    stages = len(skeleton.layers) + 1
    layers: list[list[tuple[str, str]]] = [[] for _ in range(stages)]
    for name in filter(skeleton.tensors.__contains__, wanted):
        layers[layer_of(name)] += [(name, kind) for kind in wanted[name]]
    store = Store(workdir, layers, {name: view.shape for name, view in model.tensors.items()})
    fingerprint = fingerprint_of(model, settings, ids.tobytes(), ids.shape, wanted)

    with store.locked(), streaming(skeleton, ids, threads, hessians=True) as stream:
        journal, results = store.resume(fingerprint, skeleton.device, notes)
        # The output is written while the blocks are still here.
        atomic.require_space(workdir / "blocks", sum(store.sizes[journal.layers :]) + sum(store.sizes))
        stream.next_layer, stream.results = journal.layers, results or stream.results
        rounder = Rounder(stream, store, wanted, settings.expert_coverage, solve_map)
        while True:
            if progress:
                progress(Progress("calibrating", journal.layers, stages, "layers"))
            if journal.layers == stages:
                break
            rounder.round_layer(journal)

    notes += coverage.summary(journal.coverage)
    if journal.fallbacks:
        listed = "; ".join(journal.fallbacks[:4]) + ("; ..." if len(journal.fallbacks) > 4 else "")
        notes.append(f"some Hessians could not be factored as they were ({listed})")
    if missed := [name for name in wanted if name not in journal.solved and layer_of(name) >= 0]:
        notes.append(f"{len(missed)} tensors such as {missed[0]} are never run, so they are rounded plainly")
    metadata = model.metadata | {
        ROUNDING_KEY: Rounding.ERROR_FEEDBACK.value,
        "ggufsmith.calibration.tokens": int(ids.size),
        "ggufsmith.calibration.expert_coverage": settings.expert_coverage,
    }
    models = []
    for types in choices:
        solved = [name for name in journal.solved if types[name] in wanted[name]]
        blocks = {f"solved/{name}": store.tensor(name, types[name]) for name in solved}
        tensors = model.tensors | {
            name: Source(f"solved/{name}", model.tensors[name].shape) for name in solved
        }
        stored = ChainMap[str, Any](blocks, dict(model.stored))
        models.append(replace(model, metadata=metadata, tensors=tensors, stored=stored, identity=fingerprint))
    return models


def calibrated(model: Model, types: Mapping[str, str], *args: Any, **kwargs: Any) -> Model:
    return calibrated_together(model, [types], *args, **kwargs)[0]


def fingerprint_of(model: Model, settings: CalibrationSettings, *more: object) -> str:
    """Changes with anything that the result depends on. Empty if the source cannot be told from another."""
    versions = [importlib.metadata.version(package) for package in ("ggufsmith", "torch", "transformers")]
    facts = (model.identity, versions, settings.expert_coverage, settings.device, more)
    return hashlib.sha256(repr(facts).encode()).hexdigest() if model.identity else ""


def _wanted(model: Model, choices: Sequence[Mapping[str, str]]) -> dict[str, tuple[str, ...]]:
    """The types to solve for. Blocks that the source already holds are exact, and stay."""
    wanted = {}
    for name, view in model.tensors.items():
        natives = {model.stored[leaf].native for leaf in view.sources()}
        looked_up = layer_of(name) < 0 and name != head_of(model)
        if not looked_up and (kinds := {types[name] for types in choices} & SOLVED_TYPES - natives):
            wanted[name] = tuple(sorted(kinds))
    if not wanted:
        raise UsageError(
            "calibration improves the rounding to block types such as q4_k, and this output has none to round; "
            "choose a type such as q4_k_m, or leave out the calibration"
        )
    return wanted
