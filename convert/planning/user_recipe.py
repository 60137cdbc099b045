"""Reads a user's recipe, a TOML file or another GGUF, and checks that it fits the model."""

import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ggufsmith.base.context import Context
from ggufsmith.base.text import decode_text
from ggufsmith.errors import SourceError, UsageError, naming, reported_as
from ggufsmith.model.loading import Model
from ggufsmith.quant.recipes import files
from ggufsmith.quant.recipes.rules import Recipe
from ggufsmith.quant.tensor_names import EMBEDDING, HEAD

_MAX_RECIPE_BYTES = 16 << 20


def read_recipe(path: Path, model: Model, protected: Mapping[str, str], ctx: Context) -> Recipe:
    with reported_as(SourceError, OSError, about=f"cannot read the recipe {path}"), path.open("rb") as file:
        content = file.read(4)
        if content == b"GGUF":
            return _recipe_of_gguf(path, model, protected, ctx)
        content += file.read(_MAX_RECIPE_BYTES)
    if len(content) > _MAX_RECIPE_BYTES:
        raise SourceError(f"recipe {path} is no GGUF, and a recipe is at most {_MAX_RECIPE_BYTES >> 20} MiB")
    text = decode_text(content, f"recipe {path} is no GGUF, and")
    with naming(f"recipe {path}"):
        recipe = files.parse_recipe(text)

    problems = []
    for name, kind in recipe.tensors.items():
        if name not in model.tensors:
            problems.append(f"{name} is not in this model; was the recipe made for another?")
        elif protected.get(name, kind) != kind:
            problems.append(f"{kind} for {_must_stay(name, protected)}")
    for rule in recipe.rules:
        pattern = re.compile(rule.name or "")
        if not any(pattern.search(name) for name in model.tensors if name not in protected):
            problems += unmatched(f"the pattern {rule.name!r}", pattern, rule.type, protected)
    if problems:
        raise UsageError(*(f"recipe {path}: {problem}" for problem in problems))
    return recipe


def _recipe_of_gguf(path: Path, model: Model, protected: Mapping[str, str], ctx: Context) -> Recipe:
    from ggufsmith.source.gguf_file import open_gguf

    other = open_gguf(path)
    theirs = {name: tensor.type for name, tensor in other.tensors.items()}
    if extra := [name for name in theirs if name not in model.tensors]:
        ctx.note(f"{path.name} has {len(extra)} tensors that this model lacks, such as {extra[0]}")
    if EMBEDDING in theirs:
        theirs.setdefault(HEAD, theirs[EMBEDDING])
    free = [name for name in model.tensors if name not in protected]
    if missing := [name for name in free if name not in theirs]:
        raise UsageError(
            f"recipe {path} lacks {len(missing)} of this model's tensors, such as {missing[0]}; "
            "it must be a GGUF of a model with the same layers"
        )
    if raised := [name for name, kind in protected.items() if theirs.get(name, kind) != kind]:
        ctx.note(f"{len(raised)} tensors such as {raised[0]} stay {protected[raised[0]]}, unlike {path.name}")

    number = other.metadata.get("general.file_type")
    file_type = int(number) if isinstance(number, int | np.integer) and 0 <= number < 2**32 else None
    known = "q8align" if "q8align" in theirs.values() else files.builtin_name(str(file_type))
    return Recipe(
        name=(known or "mixed").upper(), file_type=file_type, tensors={name: theirs[name] for name in free}
    )


def unmatched(what: str, pattern: re.Pattern[str], kind: str, protected: Mapping[str, str]) -> list[str]:
    """The problem, if any, with a pattern that matches no quantizable tensor."""
    matches = list(filter(pattern.search, protected))
    if not matches:
        return [f"{what} matches no tensor; a dry run lists their names, such as blk.0.attn_q.weight"]
    changed = [name for name in matches if protected[name] != kind]
    return [f"{what} matches only tensors like {_must_stay(name, protected)}" for name in changed[:1]]


def _must_stay(name: str, protected: Mapping[str, str]) -> str:
    return (
        f"{name}, which must stay {protected[name]}: llama.cpp crashes or goes astray "
        "on norms, biases and routers of other types"
    )
