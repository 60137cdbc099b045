"""Turns `--target-size` and `--target-bpw` into a budget for tensor data, and holds the plan to them."""

from pathlib import Path

from ggufsmith.calibration.settings import CalibrationSettings
from ggufsmith.errors import UsageError
from ggufsmith.model.importance import Importance
from ggufsmith.model.loading import Model
from ggufsmith.planning import planner, tensor_types
from ggufsmith.planning.options import Options
from ggufsmith.planning.planner import Output
from ggufsmith.planning.plans import Plan

# Room in the header for what calibration records there.
_METADATA_ALLOWANCE = 1024


def calibration_settings(options: Options) -> CalibrationSettings:
    assert options.calibration is not None
    return CalibrationSettings(
        text=options.calibration,
        tokens=options.calibration_tokens,
        expert_coverage=options.expert_coverage,
        device=options.device,
    )


def fitted_to_target(
    model: Model,
    output: Output,
    options: Options,
    importance: Importance | None,
    calibration_folder: Path | None,
    notes: list[str],
) -> Output:
    """The output with types that fit the target: measured ones if given a folder to work in, else by rule."""
    if not options.has_target:
        return output
    from ggufsmith.calibration.budget import fit_types

    plan, work = planner.plan_work(model, [output], options, importance, [])
    headers = sum(len(target.header) for target in work.targets.values())
    request = tensor_types.TypeRequest(
        "f32",
        tensor_types=options.tensor_types,
        output_tensor_type=options.output_tensor_type,
        token_embedding_type=options.token_embedding_type,
    )
    choice = fit_types(
        model,
        output.choice,
        _target_bytes(plan, options) - headers - _METADATA_ALLOWANCE,
        calibration_settings(options) if calibration_folder else None,
        calibration_folder,
        fixed=tensor_types.pinned_tensors(model, request),
        threads=options.threads,
        progress=options.progress,
        notes=notes,
    )
    fitted = output._replace(choice=choice)
    require_within_target(planner.plan_work(model, [fitted], options, importance, [])[0], options)
    return fitted


def require_within_target(plan: Plan, options: Options) -> None:
    if options.has_target and (excess := plan.size - _target_bytes(plan, options)) > 0:
        raise UsageError(f"The headers put the output {excess} bytes over its target. Use fewer splits.")


def _target_bytes(plan: Plan, options: Options) -> int:
    """Both targets count whole files, headers included."""
    if options.target_bpw is not None:
        return int(options.target_bpw * plan.parameters / 8)
    return options.size_of("target_size") or 0
