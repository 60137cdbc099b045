"""A calibrated conversion's first half: the model, with its matrices rounded by error feedback."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ggufsmith.archs.view import Source
from ggufsmith.base.progress import ProgressCallback
from ggufsmith.calibration import coverage
from ggufsmith.calibration.settings import CalibrationSettings
from ggufsmith.calibration.solving import SOLVED_TYPES, head_of
from ggufsmith.commands.verify.bounds import ROUNDING_KEY, Rounding
from ggufsmith.errors import UsageError
from ggufsmith.gguf_io.header import Metadata
from ggufsmith.model.loading import Model
from ggufsmith.quant.tensor_names import layer_of
from ggufsmith.runner.text import require_runnable

_LISTED_FALLBACKS = 4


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
    from ggufsmith.calibration.rounding import round_model
    from ggufsmith.calibration.session import Session

    session = Session(model, settings, threads, progress, notes)
    journal, blocks = round_model(session, wanted, workdir, solve_map)
    notes += coverage.summary(journal.coverage)
    if fallbacks := journal.fallbacks:
        listed = "; ".join(fallbacks[:_LISTED_FALLBACKS]) + ("; ..." if fallbacks[_LISTED_FALLBACKS:] else "")
        notes.append(f"some Hessians could not be factored as they were ({listed})")
    if missed := [name for name in wanted if name not in journal.solved]:
        notes.append(f"{len(missed)} tensors such as {missed[0]} are never run, so they are rounded plainly")

    metadata: Metadata = {
        **model.metadata,
        ROUNDING_KEY: Rounding.ERROR_FEEDBACK.value,
        "ggufsmith.calibration.tokens": int(session.ids.size),
        "ggufsmith.calibration.expert_coverage": settings.expert_coverage,
    }
    models = []
    for types in choices:
        tensors, stored = dict(model.tensors), dict(model.stored)
        for name in journal.solved:
            if types[name] in wanted[name]:
                tensors[name] = Source(f"solved/{name}", tensors[name].shape)
                stored[f"solved/{name}"] = blocks.tensor(name, types[name])
        identity = model.identity and journal.fingerprint
        models.append(replace(model, metadata=metadata, tensors=tensors, stored=stored, identity=identity))
    return models


def _wanted(model: Model, choices: Sequence[Mapping[str, str]]) -> dict[str, tuple[str, ...]]:
    """The types to solve for. Blocks that the source already holds are exact, and stay."""
    wanted = {}
    for name, view in model.tensors.items():
        natives = {model.stored[leaf].native for leaf in view.sources()}
        kinds = {types[name] for types in choices} & SOLVED_TYPES - natives
        if kinds and (layer_of(name) >= 0 or name == head_of(model)):
            wanted[name] = tuple(sorted(kinds))
    if not wanted:
        raise UsageError(
            "calibration improves the rounding to block types such as q4_k, and this output has none "
            "to round; choose a type such as q4_k_m, or leave out the calibration"
        )
    return wanted
