"""The stage of a conversion that runs a text: it measures which types pay, and rounds with error feedback."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ggufsmith.archs.view import Source
from ggufsmith.base.context import Context
from ggufsmith.base.wording import listed
from ggufsmith.calibration import coverage
from ggufsmith.calibration.settings import CalibrationSettings
from ggufsmith.calibration.solving import SOLVED_TYPES, head_of
from ggufsmith.errors import UsageError
from ggufsmith.gguf_io import keys
from ggufsmith.model.loading import Model
from ggufsmith.planning.options import TypeOptions
from ggufsmith.planning.outputs import Output
from ggufsmith.planning.size_target import candidate_types, fit_to_target
from ggufsmith.quant.tensor_names import layer_of
from ggufsmith.runner.text import require_runnable
from ggufsmith.runner.texts.sources import open_text


def calibrate_outputs(
    outputs: Sequence[Output],
    settings: CalibrationSettings,
    type_options: TypeOptions,
    folder: Path,
    solve_map: Any,
    ctx: Context,
) -> list[Output]:
    """The outputs over tensors that one pass has solved. Their blocks lie in `folder`."""
    model = outputs[0].model
    _wanted(model, outputs)
    require_runnable(model)
    settings = replace(settings, text=open_text(settings.text, ctx))
    from ggufsmith.calibration.rounding import round_model
    from ggufsmith.calibration.session import Session
    from ggufsmith.calibration.store import locked_store

    session = Session(model, settings, ctx)
    if outputs[0].size_limit is not None:
        offered = [kinds for output in outputs for kinds in candidate_types(output, type_options).values()]
        with locked_store(folder) as store:
            costs = session.survey(store, sorted(set().union(*offered))).costs
        outputs = [fit_to_target(output, type_options, ctx, costs) for output in outputs]
    wanted = _wanted(model, outputs)
    journal, blocks = round_model(session, wanted, folder, solve_map)
    ctx.note(*coverage.summary(journal.coverage))
    if journal.fallbacks:
        ctx.note(f"some Hessians could not be factored as they were: {listed(journal.fallbacks, 4, '; ')}")
    if missed := [name for name in wanted if name not in journal.solved]:
        ctx.note(f"{len(missed)} tensors such as {missed[0]} are never run, so they are rounded plainly")

    solved = {(name, kind): f"solved/{kind}/{name}" for name in journal.solved for kind in wanted[name]}
    calibrated = replace(
        model,
        metadata={
            **model.metadata,
            keys.ROUNDING: keys.ERROR_FEEDBACK,
            keys.CALIBRATION_TOKENS: int(session.ids.size),
            keys.EXPERT_COVERAGE: settings.expert_coverage,
        },
        stored={**model.stored, **{place: blocks.tensor(*key) for key, place in solved.items()}},
        identity=model.identity and journal.fingerprint,
    )

    def over_blocks(output: Output) -> Output:
        chosen = solved.keys() & output.choice.types.items()
        views = {name: Source(solved[name, kind], model.tensors[name].shape) for name, kind in chosen}
        return replace(output, model=replace(calibrated, tensors=model.tensors | views))

    return list(map(over_blocks, outputs))


def _wanted(model: Model, outputs: Sequence[Output]) -> dict[str, tuple[str, ...]]:
    """The types to solve for. Blocks that the source already holds are exact, and stay."""
    wanted = {}
    for name, view in model.tensors.items():
        natives = {model.stored[leaf].native for leaf in view.sources()}
        kinds = {output.choice.types[name] for output in outputs} & SOLVED_TYPES - natives
        if kinds and (layer_of(name) >= 0 or name == head_of(model)):
            wanted[name] = tuple(sorted(kinds))
    if not wanted:
        raise UsageError(
            "calibration improves the rounding to block types such as q4_k, and this output has none "
            "to round; choose a type such as q4_k_m, or leave out the calibration"
        )
    return wanted
