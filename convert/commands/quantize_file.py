"""A GGUF file as the source of a conversion. It needs no declaration, so any architecture will do."""

import hashlib
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ggufsmith.archs.view import Source
from ggufsmith.base.progress import ProgressCallback
from ggufsmith.commands.edit.changes import edited
from ggufsmith.commands.pipeline import check_settings, convert_model, plan_model
from ggufsmith.errors import SourceError, UsageError
from ggufsmith.model.importance import Importance, load_importance
from ggufsmith.model.loading import Model
from ggufsmith.planning import planner
from ggufsmith.planning.options import Options, PathLike
from ggufsmith.planning.plans import Plan, Result
from ggufsmith.quant import formats, q8align
from ggufsmith.source.gguf_file import GgufFile, open_gguf

_OUTPUT_KEYS = frozenset({"general.file_type", "general.quantization_version", *q8align.METADATA})
_HEAD = "output.weight"


@dataclass(frozen=True, kw_only=True)
class GgufOptions:
    """The flags of llama-quantize that have no meaning for a checkpoint."""

    allow_requantize: bool = False
    leave_output_tensor: bool = False
    keep_split: bool = False
    include_weights: Sequence[str] = ()
    exclude_weights: Sequence[str] = ()
    override_kv: Mapping[str, Any] | None = None


def quantize_file(
    source: PathLike,
    dest: PathLike | None,
    outtype: str | Sequence[str],
    *,
    allow_requantize: bool = False,
    leave_output_tensor: bool = False,
    pure: bool = False,
    tensor_types: Mapping[str, str] | Sequence[str | tuple[str, str]] = (),
    output_tensor_type: str | None = None,
    token_embedding_type: str | None = None,
    recipe: PathLike | None = None,
    imatrix: PathLike | None = None,
    include_weights: Sequence[str] = (),
    exclude_weights: Sequence[str] = (),
    override_kv: Mapping[str, Any] | None = None,
    keep_split: bool = False,
    split_max_tensors: int = 0,
    split_max_size: int | str = 0,
    threads: int | None = None,
    max_memory: int | str | None = None,
    ray: str | None = None,
    progress: ProgressCallback | None = None,
    on_note: Callable[[str], None] | None = None,
) -> Result:
    """Writes a GGUF file, whole or split, in other types, as llama-quantize does.

    Without `dest` the output is `ggml-model-TYPE.gguf` beside the source. The type `copy` changes no tensor.
    """
    options = Options(
        pure=pure,
        tensor_types=tensor_types,
        output_tensor_type=output_tensor_type,
        token_embedding_type=token_embedding_type,
        recipe=recipe,
        imatrix=imatrix,
        split_max_tensors=split_max_tensors,
        split_max_size=split_max_size,
        threads=threads,
        max_memory=max_memory,
        ray=ray,
        progress=progress,
        on_note=on_note,
    )
    own = GgufOptions(
        allow_requantize=allow_requantize,
        leave_output_tensor=leave_output_tensor,
        keep_split=keep_split,
        include_weights=include_weights,
        exclude_weights=exclude_weights,
        override_kv=override_kv,
    )
    return Requantization.of(source, dest, outtype, options, own).run()


@dataclass(frozen=True)
class Requantization:
    """A checked request, ready to be planned or run."""

    model: Model
    dest: PathLike
    outtype: str | Sequence[str]
    options: Options
    importance: Importance | None
    started: float

    @staticmethod
    def of(
        source: PathLike,
        dest: PathLike | None,
        outtype: str | Sequence[str],
        options: Options,
        own: GgufOptions,
    ) -> "Requantization":
        started = time.monotonic()
        check_settings(options)
        file = open_gguf(source)
        model = model_of(file)
        copying = isinstance(outtype, str) and outtype.lower() == "copy"
        if dest is None:
            dest = file.paths[0].with_name(f"ggml-model-{'COPY' if copying else '{FTYPE}'}.gguf")
        if copying:
            if options.recipe is not None or options.pure:
                raise UsageError("COPY keeps each tensor's type, so it goes with neither --recipe nor --pure")
            outtype, options = "f32", replace(options, recipe=source)
        if own.leave_output_tensor and _HEAD in file.tensors:
            options = replace(options, output_tensor_type=file.tensors[_HEAD].type)
        if own.keep_split:
            model, options = _split_like(file, model, options)

        notes: list[str] = []
        for output in planner.choose_outputs(model, dest, outtype, options, []):
            _check_requantizing(file, output.choice.types, own.allow_requantize, notes)
        metadata = (
            edited(model.metadata, own.override_kv, (), notes)[0] if own.override_kv else model.metadata
        )
        importance = None
        if options.imatrix is not None:
            importance = load_importance(
                options.imatrix, model, notes, include=own.include_weights, exclude=own.exclude_weights
            )
        elif own.include_weights or own.exclude_weights:
            raise UsageError("--include-weights and --exclude-weights need --imatrix")
        model = replace(model, metadata=metadata, notes=tuple(notes))
        return Requantization(model, dest, outtype, options, importance, started)

    def plan(self) -> Plan:
        return plan_model(self.model, self.dest, self.outtype, self.options, self.importance)

    def run(self) -> Result:
        return convert_model(
            self.model, self.dest, self.outtype, self.options, self.importance, started=self.started
        )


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
    if options.split_max_tensors or options.size_of("split_max_size"):
        raise UsageError("--keep-split goes with neither --split-max-tensors nor --split-max-size")
    firsts = [header.tensors[0].name for header in file.headers[1:] if header.tensors]
    starts = frozenset(q8align.joined_name(name) or name for name in firsts)
    return replace(model, split_starts=starts), replace(
        options, no_tensor_first_split=not file.headers[0].tensors
    )


def _check_requantizing(file: GgufFile, types: Mapping[str, str], allowed: bool, notes: list[str]) -> None:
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
    notes.append(f"{found}, so the output is worse than one made from the checkpoint")
