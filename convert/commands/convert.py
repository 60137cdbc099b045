"""`convert` and `plan`, which take the same arguments."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ggufsmith.base.context import Context
from ggufsmith.base.options import PathLike, taking
from ggufsmith.commands.pipeline import Options, choose_outputs, plan_outputs, write_outputs
from ggufsmith.model.importance import Importance, with_importance
from ggufsmith.model.loading import ModelOptions, load_model
from ggufsmith.planning.outputs import Output, outtypes_of
from ggufsmith.planning.plans import Plan, Result
from ggufsmith.source.checkpoint import SourceOptions


@dataclass(frozen=True)
class ConvertRequest(ModelOptions, SourceOptions, Options):
    source: Any
    dest: PathLike | None = None
    outtype: str | Sequence[str] = "auto"


@taking(ConvertRequest)
def convert(request: ConvertRequest) -> Result:
    """Converts a Hugging Face model to GGUF. Each file appears whole or not at all.

    `source` is a folder, a hub id, a live transformers model (with `tokenizer=`), or a state_dict (with
    `config=` and `tokenizer=`). `dest` is a file, a folder, or a pattern with `{ftype}`.
    """
    started, ctx = time.monotonic(), request.start()
    if isinstance(request.source, str) and not os.path.exists(request.source):
        # The hub id of a large model: the refusal must not wait for its download.
        request.check_importance(request.outtype)
    return write_outputs(*_load_and_choose(request, ctx), request, ctx, started)


@taking(ConvertRequest)
def plan(request: ConvertRequest) -> Plan:
    """What `convert` would write, with each tensor's type and each file's exact size. Nothing is written."""
    ctx = request.start()
    return plan_outputs(*_load_and_choose(request, ctx, dry_run=True), request, ctx)


def _load_and_choose(
    request: ConvertRequest, ctx: Context, *, dry_run: bool = False
) -> tuple[list[Output], Importance | None]:
    # A mistyped type must not wait for a download.
    outtypes_of(request.outtype)
    request.check_settings()
    model = load_model(request.source, reading=request, options=request, ctx=ctx, dry_run=dry_run)
    model, importance = with_importance(model, request.imatrix, ctx)
    return choose_outputs(model, request.dest, request.outtype, request, ctx), importance
