"""A GGUF file as the source of a conversion. It needs no declaration, so any architecture will do."""

import hashlib
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import Any

from ggufsmith.archs.declaration import GENERAL_TYPES
from ggufsmith.archs.view import Source
from ggufsmith.base.context import Context
from ggufsmith.base.options import PathLike, taking
from ggufsmith.commands.edit.changes import edited
from ggufsmith.commands.pipeline import FileOptions, Options, choose_outputs, plan_outputs, write_outputs
from ggufsmith.errors import SourceError, UsageError
from ggufsmith.gguf_io.solved_record import without_tensors
from ggufsmith.model.importance import Importance, with_importance
from ggufsmith.model.loading import Model
from ggufsmith.planning.outputs import Output
from ggufsmith.planning.plans import Plan, Result
from ggufsmith.quant import formats, q8align
from ggufsmith.quant.tensor_names import HEAD
from ggufsmith.source.gguf_file import GgufFile, open_gguf

_OUTPUT_KEYS = frozenset({"general.file_type", "general.quantization_version", *q8align.METADATA})


@dataclass(frozen=True)
class QuantizeRequest(FileOptions):
    source: PathLike
    dest: PathLike | None
    outtype: str | Sequence[str]
    _: KW_ONLY
    # The flags of llama-quantize that have no meaning for a checkpoint.
    allow_requantize: bool = False
    leave_output_tensor: bool = False
    keep_split: bool = False
    include_weights: Sequence[str] = ()
    exclude_weights: Sequence[str] = ()
    override_kv: Mapping[str, Any] | None = None

    def problems(self) -> Iterator[str]:
        if self.imatrix is None and (self.include_weights or self.exclude_weights):
            yield "--include-weights and --exclude-weights need --imatrix"
        if self.is_copy and (self.recipe is not None or self.pure):
            yield "COPY keeps each tensor's type, so it goes with neither --recipe nor --pure"
        if self.keep_split and (self.split_max_tensors or self.size_of("split_max_size")):
            yield "--keep-split goes with neither --split-max-tensors nor --split-max-size"

    @property
    def is_copy(self) -> bool:
        return isinstance(self.outtype, str) and self.outtype.lower() == "copy"


@taking(QuantizeRequest)
def quantize_file(request: QuantizeRequest) -> Result:
    """Writes a GGUF file, whole or split, in other types, as llama-quantize does.

    Without `dest` the output is `ggml-model-TYPE.gguf` beside the source. The type `copy` changes no tensor.
    """
    started, ctx = time.monotonic(), request.start()
    return write_outputs(*_load_and_choose(request, ctx), ctx, started)


@taking(QuantizeRequest)
def plan_file(request: QuantizeRequest) -> Plan:
    ctx = request.start()
    return plan_outputs(*_load_and_choose(request, ctx), ctx)


def _load_and_choose(
    request: QuantizeRequest, ctx: Context
) -> tuple[list[Output], Importance | None, Options]:
    options = Options(**{field.name: getattr(request, field.name) for field in fields(FileOptions)})
    options.check_settings()
    file = open_gguf(request.source)
    model, dest, outtype = model_of(file), request.dest, request.outtype
    if dest is None:
        dest = file.paths[0].with_name(f"ggml-model-{'COPY' if request.is_copy else '{FTYPE}'}.gguf")
    if request.is_copy:
        outtype, options = "f32", replace(options, recipe=request.source)
    if request.leave_output_tensor and HEAD in file.tensors:
        options = replace(options, output_tensor_type=file.tensors[HEAD].type)
    if request.keep_split:
        model, options = _split_like(file, model, options)
    if request.override_kv:
        model = replace(model, metadata=edited(model.metadata, request.override_kv, (), ctx)[0])
    model, importance = with_importance(
        model, request.imatrix, ctx, include=request.include_weights, exclude=request.exclude_weights
    )
    outputs = choose_outputs(model, dest, outtype, options, ctx)
    for output in outputs:
        if len(output.files) > 1 and model.file_kind in GENERAL_TYPES:
            raise UsageError(
                f"llama.cpp would read only the first file of a split {model.file_kind}. "
                "Leave out the options that split a file."
            )
        _check_requantizing(file, output.choice.types, request.allow_requantize, ctx)
    return [_with_true_record(output, file) for output in outputs], importance, options


def _with_true_record(output: Output, file: GgufFile) -> Output:
    """A record of calibration holds only for the tensors whose blocks are copied."""
    changed = {name for name, type in output.choice.types.items() if type != file.tensors[name].type}
    if not changed:
        return output
    metadata = without_tensors(output.model.metadata, changed, file.paths[0])
    return replace(output, model=replace(output.model, metadata=metadata))


def model_of(file: GgufFile) -> Model:
    if file.architecture is None or not file.tensors:
        lacking = "names no architecture" if file.tensors else "has no tensors"
        raise SourceError(f"{file.paths[0]} {lacking}; give a model's GGUF file")
    stamps = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in file.paths]
    return Model(
        architecture=file.architecture,
        metadata={key: value for key, value in file.metadata.items() if key not in _OUTPUT_KEYS},
        tensors={name: Source(name, tensor.shape) for name, tensor in file.tensors.items()},
        stored=file.tensors,
        inputs=file.paths,
        identity=hashlib.sha256(ascii(stamps).encode()).hexdigest(),
    )


def _split_like(file: GgufFile, model: Model, options: Options) -> tuple[Model, Options]:
    firsts = [header.tensors[0].name for header in file.headers[1:] if header.tensors]
    starts = frozenset(q8align.joined_name(name) or name for name in firsts)
    return replace(model, split_starts=starts), replace(
        options, no_tensor_first_split=not file.headers[0].tensors
    )


def _check_requantizing(file: GgufFile, types: Mapping[str, str], allowed: bool, ctx: Context) -> None:
    again = Counter(
        tensor.type
        for name, tensor in file.tensors.items()
        if types[name] != tensor.type and tensor.type not in (*formats.FLOAT_TYPES, "f64")
    )
    if not again:
        return
    found = f"{again.total()} tensors of {file.paths[0].name} are quantized already ({', '.join(again)})"
    if not allowed:
        raise UsageError(
            f"{found}, and what they have lost stays lost. "
            "Start from the checkpoint or a bf16 file, or pass --allow-requantize."
        )
    ctx.note(f"{found}, so the output is worse than one made from the checkpoint")
