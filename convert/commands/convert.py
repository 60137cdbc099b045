"""`convert` and `plan`, which take the same arguments."""

import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ggufsmith.archs.declaration import COMPANIONS
from ggufsmith.base.context import Context
from ggufsmith.base.options import PathLike, taking
from ggufsmith.commands.pipeline import Options, choose_companion, choose_outputs, plan_outputs, write_outputs
from ggufsmith.model.companions import KindOptions, companion_note, companions_in
from ggufsmith.model.embeddings import DENSE_FLAG
from ggufsmith.model.importance import Importance, with_importance
from ggufsmith.model.loading import ModelOptions, load_model
from ggufsmith.planning.outputs import Output, outtypes_of
from ggufsmith.planning.plans import Plan, Result
from ggufsmith.source.checkpoint import SourceOptions


@dataclass(frozen=True)
class ConvertRequest(KindOptions, ModelOptions, SourceOptions, Options):
    source: Any
    dest: PathLike | None = None
    outtype: str | Sequence[str] = "auto"

    def problems(self) -> Iterator[str]:
        asked = COMPANIONS[self.file_kind].flag if self.file_kind else "--companions" * self.companions
        splits = self.split_max_tensors or self.size_of("split_max_size") or self.no_tensor_first_split
        conflicts = {
            "--vocab-only": asked and self.vocab_only,
            "calibration": self.file_kind and self.calibrating,
            "--tp and --ep": self.file_kind and self.is_sharded,
            DENSE_FLAG: self.file_kind and self.sentence_transformers_dense_modules,
            "--no-mtp": self.draft and not self.mtp,
            "--imatrix": self.mmproj and self.imatrix is not None,
            "the options that split a file": self.mmproj and splits,
        }
        for other in filter(conflicts.get, conflicts):
            yield f"{asked} does not go with {other}. Leave out one of them."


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
    model = load_model(
        request.source,
        reading=request,
        options=request,
        ctx=ctx,
        file_kind=request.file_kind,
        dry_run=dry_run,
    )
    model, importance = with_importance(model, request.imatrix, ctx)
    outputs = choose_outputs(model, request.dest, request.outtype, request, ctx)
    if request.file_kind is None and not request.vocab_only:
        outputs += _companions(outputs, request, ctx, dry_run=dry_run)
    return outputs, importance


def _companions(main: list[Output], request: ConvertRequest, ctx: Context, *, dry_run: bool) -> list[Output]:
    checkpoint = main[0].model.checkpoint
    assert checkpoint is not None
    kinds = companions_in(checkpoint)
    if not request.companions:
        ctx.note(*map(companion_note, kinds))
        return []
    if not kinds:
        ctx.note("The checkpoint gives no projector and no draft, so --companions adds no file.")
    outputs = []
    for kind in kinds:
        fused = request.fuse_gate_up_exps and kind == "draft"
        options = ModelOptions(
            model_name=request.model_name, metadata=request.metadata, fuse_gate_up_exps=fused
        )
        model = load_model(checkpoint, request, options, ctx, file_kind=kind, dry_run=dry_run)
        outputs += choose_companion(model, main, request.dest, ctx)
    return outputs
