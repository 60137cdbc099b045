"""`estimate`: what will I get, and will it fit?"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ggufsmith.archs.config import shown
from ggufsmith.archs.kinds import U32_MAX
from ggufsmith.commands.estimate import counts, rank_matrices
from ggufsmith.commands.estimate.estimates import Estimate, SizeEstimate
from ggufsmith.commands.estimate.model_lookup import Found, find_model
from ggufsmith.errors import UsageError
from ggufsmith.model.importance import load_importance
from ggufsmith.model.loading import Model
from ggufsmith.planning.layout import lay_out_files
from ggufsmith.planning.options import Options, PathLike
from ggufsmith.planning.planner import outtypes_of
from ggufsmith.planning.tensor_types import (
    OUTTYPES,
    Choice,
    Overrides,
    TypeRequest,
    choose_types,
    model_count,
    pinned_tensors,
)
from ggufsmith.quant.recipes.rules import is_routed

_USUAL = ("bf16", "q8align", "q8_0", "q6_k", "q5_k_m", "q4_k_m", "q4_0", "iq4_xs", "q3_k_m", "q2_k")


def estimate(
    source: PathLike | Mapping[str, Any],
    outtype: str | Sequence[str] | None = None,
    *,
    context: int | None = None,
    tp: int | Sequence[int] = (),
    ep: int | Sequence[int] = (),
    revision: str | None = None,
    mtp: bool = True,
    pure: bool = False,
    tensor_types: Overrides = (),
    output_tensor_type: str | None = None,
    token_embedding_type: str | None = None,
    recipe: PathLike | None = None,
    imatrix: PathLike | None = None,
) -> Estimate:
    """A model's sizes in each output type, and its shapes on each rank, without reading its weights.

    `source` is a folder, a hub id, a config.json or its contents, or a name from the built-in catalogue.
    `outtype` is as for `convert`, or "all"; the default is the usual types. `context` defaults to the model's
    longest. Every size of `tp` is paired with every size of `ep`.
    """
    tps, eps = _counts("tp", tp), _counts("ep", ep)
    _counts("context", () if context is None else context)
    asked = None if outtype is None or outtype == "all" else outtypes_of(outtype)
    found = find_model(source, revision, mtp)
    model, notes = found.model, list(found.model.notes)
    if imatrix is not None:
        model = replace(model, metadata=model.metadata | load_importance(imatrix, model, notes).metadata)

    request = TypeRequest(
        "",
        pure=pure,
        tensor_types=tensor_types,
        output_tensor_type=output_tensor_type,
        token_embedding_type=token_embedding_type,
        recipe=recipe,
        has_importance=imatrix is not None,
    )
    if asked is None:
        offered = OUTTYPES if outtype else ("auto",) if recipe else _USUAL
        asked = [name for name in offered if name != "q8align" or (not pure and _suits_q8align(model))]
    choices = {}
    for name in asked:
        floats = model.checkpoint.float_type if model.checkpoint else "bf16"
        choice = _choose(found, replace(request, outtype=floats if name == "auto" else name))
        choices[choice.label.lower() if recipe or name == "auto" else name] = choice

    longest = model_count(model, "context_length")
    if context is not None and context > longest:
        notes.append(f"The model's own context is only {longest:,} tokens.")
    total, active, predicting = counts.parameter_counts(model)
    types = {name: choice.types for name, choice in choices.items()}
    return Estimate(
        name=found.name,
        architecture=model.architecture,
        origin=found.origin,
        parameters=total,
        active_parameters=active,
        mtp_parameters=predicting,
        context=context or longest,
        kv_cache_size=counts.kv_cache_size(model, context or longest),
        sizes=tuple(_sized(model, name, choice) for name, choice in choices.items()),
        shardings=rank_matrices.shardings(model, types, tps or [1], eps or [1]) if tps or eps else (),
        notes=tuple(dict.fromkeys(notes)),
    )


def _counts(option: str, given: int | Sequence[int]) -> list[int]:
    values = list(given) if isinstance(given, Sequence) else [given]
    if not all(isinstance(value, int) and 1 <= value <= U32_MAX for value in values):
        raise UsageError(f"--{option} takes whole numbers from 1 to {U32_MAX}, not {shown(given)}.")
    return list(dict.fromkeys(values))


def _suits_q8align(model: Model) -> bool:
    shapes = [view.shape for name, view in model.tensors.items() if is_routed(name) and len(view.shape) == 3]
    return bool(shapes) and not any(rows % 2 or columns % 32 for _, rows, columns in shapes)


def _choose(found: Found, request: TypeRequest) -> Choice:
    choice = choose_types(found.model, request, [])
    # Without the tensors, only the config tells that the experts are MXFP4, which a conversion keeps.
    quantization = found.config.get("quantization_config")
    stated = isinstance(quantization, Mapping) and quantization.get("quant_method") == "mxfp4"
    if found.origin == "checkpoint" or not stated or request.outtype in ("f32", "q8align"):
        return choice
    kept = {name for name in choice.types if is_routed(name) and name.endswith(".weight")}
    kept -= pinned_tensors(found.model, request)
    fallbacks = {name: kind for name, kind in choice.fallbacks.items() if name not in kept}
    return replace(choice, types=choice.types | dict.fromkeys(kept, "mxfp4"), fallbacks=fallbacks)


def _sized(model: Model, outtype: str, choice: Choice) -> SizeEstimate:
    file = lay_out_files(model, choice, Path("model.gguf"), Options())[0].file
    experts = sum(tensor.size for tensor in file.tensors if is_routed(tensor.name))
    return SizeEstimate(
        outtype=outtype,
        size=file.size,
        bits_per_weight=file.bits_per_weight,
        expert_size=experts,
        other_size=sum(tensor.size for tensor in file.tensors) - experts,
        fallbacks=len(choice.fallbacks),
    )
