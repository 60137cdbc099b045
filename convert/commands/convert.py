"""`convert` and `plan`, which take the same arguments: those of `Request`."""

import functools
import inspect
import time
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from ggufsmith.commands.pipeline import check_settings, convert_model, plan_model
from ggufsmith.model.loading import Model, load_model
from ggufsmith.planning import planner
from ggufsmith.planning.options import Request
from ggufsmith.planning.plans import Plan, Result

_Arguments = ParamSpec("_Arguments")
_Returned = TypeVar("_Returned")


def _taking(
    make: Callable[_Arguments, Request],
) -> Callable[[Callable[[Request], _Returned]], Callable[_Arguments, _Returned]]:
    """Gives a function of a request the request's own signature, for `help` and for type checkers."""

    def decorate(function: Callable[[Request], _Returned]) -> Callable[_Arguments, _Returned]:
        @functools.wraps(function)
        def call(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Returned:
            return function(make(*arguments, **keywords))

        returned = inspect.signature(function).return_annotation
        call.__dict__["__signature__"] = inspect.signature(make).replace(return_annotation=returned)
        return call

    return decorate


@_taking(Request)
def convert(request: Request) -> Result:
    """Converts a Hugging Face model to GGUF. Each file appears whole or not at all.

    `source` is a folder, a hub id, a live transformers model (with `tokenizer=`), or a state_dict (with
    `config=` and `tokenizer=`). `dest` is a file, a folder, or a pattern with `{ftype}`.
    """
    started = time.monotonic()
    return convert_model(_load(request), request.dest, request.outtype, request, started=started)


@_taking(Request)
def plan(request: Request) -> Plan:
    """What `convert` would write, with each tensor's type and each file's exact size. Nothing is written."""
    return plan_model(_load(request), request.dest, request.outtype, request)


def _load(request: Request) -> Model:
    # A mistyped type must not wait for a download.
    planner.outtypes_of(request.outtype)
    check_settings(request)
    return load_model(
        request.source,
        config=request.config,
        tokenizer=request.tokenizer,
        lora=request.lora,
        revision=request.revision,
        remote=request.remote,
        pre_tokenizer=request.pre_tokenizer,
        model_name=request.model_name,
        metadata=request.metadata,
        vocab_only=request.vocab_only,
        mtp=request.mtp,
        fuse_gate_up_exps=request.fuse_gate_up_exps,
        progress=request.progress,
    )
