"""The steps of a conversion, in order: choose, plan, check, calibrate, write, verify."""

import contextlib
import os
import shutil
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ggufsmith.base import atomic, extras
from ggufsmith.base.notes import Notes
from ggufsmith.calibration.size_target import calibration_settings, fitted_to_target, require_within_target
from ggufsmith.errors import OutputError, SourceError, UsageError, reported_as
from ggufsmith.model.importance import Importance, load_importance
from ggufsmith.model.loading import Model
from ggufsmith.planning import planner
from ggufsmith.planning.options import Options, PathLike
from ggufsmith.planning.planner import Output
from ggufsmith.planning.plans import Plan, PlannedFile, Result
from ggufsmith.planning.tensor_types import recipe_text
from ggufsmith.planning.work import Work
from ggufsmith.quant import codec
from ggufsmith.quant.errors import QuantError
from ggufsmith.writing import executor, writer
from ggufsmith.writing.work_units import Limits, limits_for


def check_settings(options: Options) -> None:
    """Raises what is wrong whatever the model, so that it need not wait for a download."""
    with reported_as(UsageError, QuantError):
        codec.simd_path()
    limits_for(options.threads, options.size_of("max_memory"), 0)
    if options.ray is not None:
        extras.require_installed("ray", "--ray")
    named = {"--recipe": options.recipe, "--imatrix": options.imatrix}
    if missing := {
        flag: path for flag, path in named.items() if path is not None and not os.path.exists(path)
    }:
        raise SourceError(*(f"{flag}: there is no file {path}." for flag, path in missing.items()))


def plan_model(
    model: Model,
    dest: PathLike | None,
    outtype: str | Sequence[str],
    options: Options,
    importance: Importance | None = None,
) -> Plan:
    notes = Notes(model.notes, options.on_note)
    importance = importance or _importance(model, options, notes)
    outputs = planner.choose_outputs(model, dest, outtype, options, notes)
    outputs = [fitted_to_target(model, output, options, importance, None, notes) for output in outputs]
    if options.calibration is not None:
        what = "its choice of types and " if options.has_target else ""
        notes.append(f"Calibration has not run, so this plan lacks {what}a few bytes of its metadata.")
    return planner.plan_work(model, outputs, options, importance, notes)[0]


def convert_model(
    model: Model,
    dest: PathLike | None,
    outtype: str | Sequence[str],
    options: Options,
    importance: Importance | None = None,
    *,
    started: float | None = None,
) -> Result:
    """`importance` stands in for the whole of `options.imatrix`, for a caller that uses a part of it."""
    started = started or time.monotonic()
    notes = Notes(model.notes, options.on_note)
    importance = importance or _importance(model, options, notes)
    asked = planner.choose_outputs(model, dest, outtype, options, notes)
    calibrating = options.calibration is not None
    # Until calibration has chosen the types, the fixed rule tells whether the budget and the disk suffice.
    outputs = [
        fitted_to_target(model, each, options, importance, None, [] if calibrating else notes)
        for each in asked
    ]
    plan, work = planner.plan_work(model, outputs, options, importance, notes)
    limits = limits_for(options.threads, options.size_of("max_memory"), plan.size)
    named = (options.recipe, options.imatrix, options.calibration)
    writer.check_room(work, [*model.inputs, *(Path(path) for path in named if path is not None)])

    files: list[PlannedFile] = []
    recipes = []
    resumed = 0
    with writer.claimed(work), _workers(options, limits, work, notes) as (fill, solve_map):
        if calibrating:
            rounds = _calibrated(model, asked, options, solve_map, notes)
        else:
            rounds = iter([(plan, work, outputs)])
        for round_plan, round_work, round_outputs in rounds:
            resumed += writer.write(round_work, fill, options.progress, notes)
            files += round_plan.files
            recipes += [_save_recipe(output) for output in round_outputs if options.has_target]
    if options.verify:
        _verify(model, work, options)
    seconds = time.monotonic() - started
    return Result(
        plan.architecture, plan.parameters, tuple(files), tuple(notes), seconds, resumed, tuple(recipes)
    )


def _importance(model: Model, options: Options, notes: list[str]) -> Importance | None:
    return None if options.imatrix is None else load_importance(options.imatrix, model, notes)


@contextlib.contextmanager
def _workers(
    options: Options, limits: Limits, work: Work, notes: list[str]
) -> Iterator[tuple[writer.Filler, Any]]:
    """What fills the files, and what runs the error-feedback solves (None for this process)."""
    if options.ray is None:
        yield (lambda part, report: executor.execute(part, limits, report)), None
        return
    from ggufsmith.writing import cluster

    with cluster.connected(options.ray, work, options, notes) as workers:
        yield workers.fill, workers.map


def _calibrated(
    model: Model, asked: Sequence[Output], options: Options, solve_map: Any, notes: list[str]
) -> Iterator[tuple[Plan, Work, list[Output]]]:
    """Each output's work, over tensors that one pass has solved. These stay on disk until all is written."""
    from ggufsmith.calibration.run import calibrated_together

    folder = asked[0].path.absolute().with_name(asked[0].path.name + ".calibration")
    outputs = [fitted_to_target(model, output, options, None, folder, notes) for output in asked]
    solved = calibrated_together(
        model,
        [output.choice.types for output in outputs],
        calibration_settings(options),
        folder,
        threads=options.threads,
        solve_map=solve_map,
        progress=options.progress,
        notes=notes,
    )
    for rounded, output in zip(solved, outputs, strict=True):
        plan, work = planner.plan_work(rounded, [output], options, None, notes)
        require_within_target(plan, options)
        yield plan, work, [output]
    shutil.rmtree(folder, ignore_errors=True)


def _save_recipe(output: Output) -> Path:
    path = output.path.with_name(output.path.name.removesuffix(".gguf") + ".recipe.toml")
    with atomic.replacing(path) as temporary:
        temporary.write_text(recipe_text(output.choice), encoding="utf-8")
    return path


def _verify(model: Model, work: Work, options: Options) -> None:
    from ggufsmith.commands.verify import verify_model

    for path in dict.fromkeys(target.first for target in work.targets.values()):
        verification = verify_model(path, model, threads=options.threads, progress=options.progress)
        if not verification.ok:
            raise OutputError(
                f"{path} was written, but is not its source. Do not use it.", *verification.problems
            )
