"""What a command says about a plan or a finished conversion."""

from ggufsmith.cli import console
from ggufsmith.planning.plans import Plan, PlannedTensor, Result


def report(outcome: Plan, *, tensors: bool, verified: bool = False) -> None:
    """The notes are left out: they have been shown as they arose."""
    for file in outcome.files:
        if tensors and file.tensors:
            console.say(console.table(("tensor", "shape", "type", "bytes"), map(_row, file.tensors)))
        size = (
            f"{console.size(file.size)}, {file.bits_per_weight:.2f} bits per weight"
            if file.tensors
            else console.size(file.size)
        )
        summary = f"{outcome.architecture} {file.outtype}, {len(file.tensors)} tensors, {size}"
        if not isinstance(outcome, Result):
            console.say(f"Would write {file.path}: {summary}, exactly {file.size} bytes")
        elif file is outcome.files[-1]:
            console.say(
                f"Wrote {file.path}: {summary}, in {outcome.seconds:.1f} s{_remarks(outcome, verified)}"
            )
        else:
            console.say(f"Wrote {file.path}: {summary}")
    if isinstance(outcome, Result):
        for recipe in outcome.recipes:
            console.say(f"Saved the choice of types in {recipe}, for --recipe")
    elif len(outcome.files) > 1:
        console.say(
            f"In all {len(outcome.files)} files, {console.size(outcome.size)}, exactly {outcome.size} bytes"
        )


def _row(tensor: PlannedTensor) -> tuple[str, str, str, int]:
    fallback = f" (rows do not fit {tensor.fallback_from})" if tensor.fallback_from else ""
    return tensor.name, " x ".join(map(str, tensor.shape)), tensor.type + fallback, tensor.size


def _remarks(result: Result, verified: bool) -> str:
    resumed = f", resumed after {console.size(result.resumed_bytes)}" if result.resumed_bytes else ""
    return resumed + (", verified" if verified else "")
