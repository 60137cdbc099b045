"""Is a GGUF file still its source?"""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np
from gguf import TokenType

from ggufsmith.archs import registry
from ggufsmith.archs.config_recovery import significant_axes
from ggufsmith.archs.declaration import GENERAL_TYPES
from ggufsmith.archs.view import Source, View
from ggufsmith.base.context import Context, RunOptions
from ggufsmith.base.options import PathLike, taking
from ggufsmith.commands.verify.bounds import Rounding, rounding_of
from ggufsmith.commands.verify.embeddings import check_embeddings
from ggufsmith.commands.verify.hyperparameters import check_hyperparameters
from ggufsmith.commands.verify.logits import check_logits, require_llama_cpp
from ggufsmith.commands.verify.matrices import Pair, WeightComparison
from ggufsmith.commands.verify.repacking import repackings
from ggufsmith.commands.verify.tokens import check_vocabulary
from ggufsmith.commands.verify.verdict import Check, TensorCheck, Verification
from ggufsmith.errors import UnsupportedError
from ggufsmith.gguf_io.solved_record import Entry, read_record
from ggufsmith.model import sharding
from ggufsmith.model.adapter import load_adapter
from ggufsmith.model.file_kinds import gives_embeddings, kind_of
from ggufsmith.model.loading import Model, ModelOptions, load_model
from ggufsmith.planning.ternary import TERNARY_ERROR, ternary_warning
from ggufsmith.quant.formats import FORMATS
from ggufsmith.quant.tensor_names import EMBEDDING, HEAD, layer_of
from ggufsmith.source.checkpoint import SourceOptions
from ggufsmith.source.gguf_file import GgufFile, open_gguf
from ggufsmith.vocab.vocabulary import PREFIX


@dataclass(frozen=True)
class VerifyRequest(RunOptions, SourceOptions):
    file: PathLike
    source: Any
    _: KW_ONLY
    logits: bool = False
    prompt: str | None = None
    repack: bool = False
    imatrix: PathLike | None = None

    def problems(self) -> Iterator[str]:
        if self.prompt is not None and not self.logits:
            yield "A prompt is only used to compare logits. Add --logits, or leave the prompt out."
        if self.imatrix is not None and not self.repack:
            yield "An importance matrix is only used to pack the source again. Add --repack, or leave it out."


@taking(VerifyRequest)
def verify(request: VerifyRequest) -> Verification:
    """Compares a GGUF file with the checkpoint that it was made from, which is given as to `convert`.

    A mismatch is a result and not an error: see `Verification.ok`. With `logits`, llama.cpp also runs the
    file on `prompt`, beside the source in transformers. An embedding model's vectors or scores are compared.
    With `repack`, an uncalibrated file must also hold the very bytes that this release gives with `imatrix`.
    """
    ctx, opened = request.start(), open_gguf(request.file)
    if request.logits:
        require_llama_cpp(opened, request.prompt)
    model, warnings = load_like(opened, request.source, request, ctx)
    exact_pre = request.pre_tokenizer is not None
    result = verify_model(
        opened, model, ctx, exact_pre=exact_pre, repack=request.repack, imatrix=request.imatrix
    )
    checks = []
    if request.logits and opened.architecture == model.architecture:
        as_saved = request.config is None and request.lora is None
        if gives_embeddings(opened.metadata):
            checks = check_embeddings(opened, model, request.prompt, ctx, as_saved=as_saved)
        else:
            pairs, misfits = paired(opened, model.tensors)
            decoded = None if misfits else with_weights_of(opened, model, pairs)
            checks = check_logits(opened, model, decoded, request.prompt, ctx, as_saved=as_saved)
        if not all(check.ok for check in checks):
            # The conversion's warnings name the known limits of llama.cpp.
            ctx.note(*warnings)
    return replace(result, checks=(*result.checks, *checks), notes=tuple(ctx.notes))


def verify_model(
    file: PathLike | GgufFile,
    model: Model,
    ctx: Context,
    *,
    exact_pre: bool = True,
    repack: bool = False,
    imatrix: PathLike | None = None,
) -> Verification:
    """As `verify`, for a source that is already open. A rank's file is compared with its share of `model`."""
    opened = file if isinstance(file, GgufFile) else open_gguf(file)
    if opened.architecture != model.architecture:
        problem = (
            f"the file's architecture is {opened.architecture!r}, and the source's {model.architecture!r}"
        )
        check = Check(name="architecture", summary=model.architecture, problems=(problem,))
        return Verification(path=opened.paths[0], checks=(check,), tensors=(), notes=())
    again = repackings(opened, model, imatrix, ctx) if repack else {}
    model.download()
    if (rank := sharding.read_rank(opened.metadata, opened.paths[0])) is not None:
        model = sharding.rank_model(model, rank)
    section = "adapter" if model.file_kind == "adapter" else model.architecture
    checks = [check_hyperparameters(section, opened.metadata, model.metadata, ctx)]
    if model.file_kind not in GENERAL_TYPES:
        checks += check_vocabulary(opened.metadata, model.metadata, ctx, exact_pre=exact_pre)
    tensors: list[TensorCheck] = []
    if model.tensors or opened.tensors:
        pairs, problems = paired(opened, model.tensors)
        checks.append(
            Check(name="tensors", summary=f"{len(model.tensors)} names and shapes", problems=problems)
        )
        pairs = [replace(pair, repacking=again.get(pair.name)) for pair in pairs]
        tensors, faults = WeightComparison(model.stored, ctx).run(pairs)
        if (
            faults
            and again
            and all(pair.unlike for pair in pairs if pair.repacking and layer_of(pair.name) >= 0)
        ):
            ctx.note(
                "No layer's tensor is what packing again gives. That is also so for a sound file from "
                "another program, another release or another importance matrix: verify it without --repack."
            )
        lost = [
            each for each in tensors if each.ok and FORMATS[each.type].ternary and each.error > TERNARY_ERROR
        ]
        if lost:
            ctx.note(ternary_warning(lost[0].type, max(each.error for each in lost)))
        checks.append(Check(name="weights", summary=_summary(pairs, tensors), problems=tuple(faults)))
    elif (spare := opened.size - sum(header.data_offset for header in opened.headers)) > 0:
        problem = f"the file lists no tensors, yet {spare:,} bytes follow its header"
        checks.append(Check(name="tensors", summary="", problems=(problem,)))
    else:
        ctx.note("The file holds a vocabulary and no tensors, so no weights were compared.")
    return Verification(
        path=opened.paths[0], checks=tuple(checks), tensors=tuple(tensors), notes=tuple(ctx.notes)
    )


def load_like(opened: GgufFile, source: Any, reading: SourceOptions, ctx: Context) -> tuple[Model, list[str]]:
    """The source, under the options of conversion that the file shows signs of, and its warnings."""
    stated_pre = opened.metadata.get("tokenizer.ggml.pre")
    mtp_layers = opened.metadata.get(f"{opened.architecture}.nextn_predict_layers")
    options = ModelOptions(
        vocab_only=not opened.tensors,
        sentence_transformers_dense_modules="dense_2.weight" in opened.tensors,
        fuse_gate_up_exps=any(".ffn_gate_up_exps." in name for name in opened.tensors),
        mtp=any(".nextn." in name for name in opened.tensors) or (type(mtp_layers) is int and mtp_layers > 0),
    )
    loading, kind = ctx.muted(), kind_of(opened.metadata, opened.tensors)
    if kind == "adapter":
        if reading.lora is not None:
            # The source is then the adapter's base.
            source, reading = reading.lora, replace(reading, config=reading.config or source, revision=None)
        return load_adapter(source, reading, ctx, fuse_gate_up=options.fuse_gate_up_exps), []
    try:
        model = load_model(source, reading, options, loading, file_kind=kind)
    except UnsupportedError:
        # An unrecognised pre-tokenizer converts only under an override, and the file names it.
        if reading.pre_tokenizer is not None or not isinstance(stated_pre, str) or stated_pre == "default":
            raise
        model = load_model(
            source, replace(reading, pre_tokenizer=stated_pre), options, loading, file_kind=kind
        )
        ctx.note(
            f"The source splits text in a way that we do not recognise, so the file's pre-tokenizer "
            f"{stated_pre!r} is taken on trust. --logits compares the token ids of a prompt."
        )
    return _trimmed_like(opened, _named_like(opened, model)), loading.notes


def _named_like(opened: GgufFile, model: Model) -> Model:
    """llama.cpp's converter gives some models another name inside a multimodal one."""
    config, name = model.checkpoint.config if model.checkpoint else {}, opened.architecture
    if name is None or name == model.architecture or name != config.get("model_type"):
        return model
    if name not in (each.wrapped_name for each in registry.named(model.architecture)):
        return model
    prefix = re.compile(rf"^{re.escape(model.architecture)}\.")
    metadata = {prefix.sub(f"{name}.", key): value for key, value in model.metadata.items()}
    return replace(model, architecture=name, metadata=metadata)


def _trimmed_like(opened: GgufFile, model: Model) -> Model:
    """llama.cpp's converter drops the rows that only pad some embeddings, such as Gemma 3's."""
    tokens, kinds = opened.metadata.get(PREFIX + "tokens"), model.metadata.get(PREFIX + "token_type")
    embedding = opened.tensors.get(EMBEDDING)
    if not (isinstance(tokens, list) and isinstance(kinds, np.ndarray) and embedding):
        return model
    count = len(tokens)
    if not embedding.shape[0] == count < len(kinds) or (kinds[count:] != TokenType.UNUSED).any():
        return model
    metadata: dict[str, Any] = dict(model.metadata)
    for key in metadata.keys() & {PREFIX + "tokens", PREFIX + "token_type", PREFIX + "scores"}:
        metadata[key] = metadata[key][:count]
    for key in metadata.keys() & {f"{model.architecture}.vocab_size"}:
        metadata[key] = count
    rows = {name: model.tensors[name].slice(0, 0, count) for name in model.tensors.keys() & {HEAD, EMBEDDING}}
    return replace(model, metadata=metadata, tensors=model.tensors | rows)


def paired(opened: GgufFile, views: Mapping[str, View]) -> tuple[list[Pair], tuple[str, ...]]:
    if HEAD in opened.tensors and HEAD not in views and EMBEDDING in views:
        # A tied head may be stored twice.
        views = {**views, HEAD: views[EMBEDDING]}
    pairs, record = [], read_record(opened.metadata, opened.paths[0])
    problems = [f"{name} is missing from the file" for name in views if name not in opened.tensors]
    for name, tensor in opened.tensors.items():
        view = views.get(name)
        if view is None:
            problems.append(f"{name} is not in the source")
        elif significant_axes(tensor.shape) != significant_axes(view.shape):
            problems.append(f"{name} has the shape {list(tensor.shape)}, not {list(view.shape)}")
        else:
            pairs.append(Pair(name, tensor, view, *_rounding(opened, name, record.get(name))))
    return pairs, tuple(problems)


def with_weights_of(opened: GgufFile, source: Model, pairs: list[Pair]) -> Model:
    tensors = {pair.name: Source(pair.name, pair.tensor.shape).reshape(*pair.view.shape) for pair in pairs}
    return replace(source, tensors=tensors, stored=opened.tensors)


def _rounding(opened: GgufFile, name: str, entry: Entry | None) -> tuple[Rounding, Entry | None]:
    tensor = opened.tensors[name]
    if entry and entry.type == tensor.type and len(entry.errors) == math.prod(tensor.shape[:-2]):
        return Rounding.RECORDED, entry
    # Calibration leaves some tensors to plain rounding, always including an embedding that is not the head.
    plain = entry.type is None if entry else name == EMBEDDING and HEAD in opened.tensors
    return rounding_of(opened.metadata, calibrated=not plain), None


def _summary(pairs: list[Pair], tensors: list[TensorCheck]) -> str:
    matrices = sum(len(pair.tallies) for pair in pairs)
    worst = max(tensors, key=lambda tensor: tensor.error, default=None)
    if worst is None or worst.error == 0:
        return f"{matrices:,} matrices and vectors, all exact"
    roundings = {pair.rounding for pair in pairs}
    wider = [each.value for each in (Rounding.ERROR_FEEDBACK, Rounding.IMPORTANCE) if each in roundings]
    bound = f" (bounds for {wider[0]} rounding)" if wider else ""
    if Rounding.RECORDED in roundings:
        bound += " (held to the record of its error-feedback rounding)"
    if any(pair.repacking for pair in pairs):
        bound = " (held to the bytes of packing again)"
    return f"{matrices:,} matrices and vectors, relative error up to {worst.error:.3g} in {worst.type}{bound}"
