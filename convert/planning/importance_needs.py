"""Which outputs must not be written without an importance matrix or calibration, as in llama-quantize."""

from collections.abc import Iterator

from ggufsmith.archs.declaration import FileKind
from ggufsmith.model.loading import Model
from ggufsmith.planning.options import TypeOptions
from ggufsmith.planning.tensor_types import Choice, is_stored_as
from ggufsmith.quant.recipes import files
from ggufsmith.quant.tensor_names import role_of

TYPES_NEEDING_IMPORTANCE = frozenset(("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs"))


def without_importance(label: str, file_kind: FileKind = "text") -> str:
    advice = "Give --imatrix FILE, or convert the checkpoint with --calibrate or --calibration TEXT."
    if file_kind != "text":
        advice = f"Calibration cannot find that out for {file_kind} files."
    return (
        f"{label} has codebook types that give nonsense unless the rounding knows which weights matter. "
        f"{advice} "
        "The smallest output types that need neither are q2_k and iq3_s."
    )


def needs_importance(outtype: str, options: TypeOptions) -> bool:
    """For a model that is not known yet, and whose rows are taken to divide by 256."""
    recipe = files.builtin(outtype)
    kinds = [str(recipe.default), *(rule.type for rule in recipe.rules if not options.pure)]
    return not TYPES_NEEDING_IMPORTANCE.isdisjoint(kinds)


def importance_problems(model: Model, choice: Choice) -> Iterator[str]:
    """Blocks that are only copied need no importance, nor do the embedding and the head."""
    if not choice.has_importance and any(
        kind in TYPES_NEEDING_IMPORTANCE
        and role_of(name) not in ("head", "embedding")
        and not is_stored_as(model, name, kind)
        for name, kind in choice.types.items()
    ):
        yield without_importance(choice.label, model.file_kind)
