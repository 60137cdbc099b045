"""Is a GGUF file still its source?"""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from gguf import TokenType

from ggufsmith.archs.config_recovery import significant_axes
from ggufsmith.archs.view import View
from ggufsmith.base.progress import ProgressCallback
from ggufsmith.commands.verify.bounds import Rounding, rounding_of
from ggufsmith.commands.verify.hyperparameters import check_hyperparameters
from ggufsmith.commands.verify.logits import check_logits, require_engine
from ggufsmith.commands.verify.matrices import Pair, WeightComparison
from ggufsmith.commands.verify.tokens import check_vocabulary
from ggufsmith.commands.verify.verdict import Check, TensorCheck, Verification
from ggufsmith.errors import UnsupportedError, UsageError
from ggufsmith.model import sharding
from ggufsmith.model.loading import Model, load_model
from ggufsmith.quant.tensor_names import EMBEDDING, HEAD
from ggufsmith.source.gguf_file import GgufFile, open_gguf
from ggufsmith.vocab.vocabulary import PREFIX


def verify(
    file: str | os.PathLike[str],
    source: Any,
    *,
    config: Any = None,
    tokenizer: Any = None,
    lora: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    remote: bool = False,
    pre_tokenizer: str | None = None,
    logits: bool = False,
    prompt: str | None = None,
    threads: int | None = None,
    progress: ProgressCallback | None = None,
) -> Verification:
    """Compares a GGUF file with the checkpoint that it was made from, which is given as to `convert`.

    A mismatch is a result and not an error: see `Verification.ok`. With `logits`, llama.cpp also runs the
    file on `prompt`, beside the source in transformers.
    """
    if threads is not None and threads < 1:
        raise UsageError(f"threads is {threads}. Give 1 or more, or leave it out to use every core.")
    if prompt is not None and not logits:
        raise UsageError("A prompt is only used to compare logits. Add --logits, or leave the prompt out.")
    opened = open_gguf(file)
    if logits:
        require_engine(opened, prompt)
    options = {"config": config, "tokenizer": tokenizer, "lora": lora, "revision": revision, "remote": remote}
    notes: list[str] = []
    model = load_like(opened, source, pre_tokenizer, {**options, "progress": progress}, notes)
    result = verify_model(
        opened, model, exact_pre=pre_tokenizer is not None, threads=threads, progress=progress
    )
    notes += result.notes
    checks = list(result.checks)
    if logits and opened.architecture == model.architecture:
        as_saved = config is None and lora is None
        checks += check_logits(
            opened, model, prompt, as_saved=as_saved, threads=threads, notes=notes, progress=progress
        )
    return replace(result, checks=tuple(checks), notes=tuple(notes))


def verify_model(
    file: str | os.PathLike[str] | GgufFile,
    model: Model,
    *,
    exact_pre: bool = True,
    threads: int | None = None,
    progress: ProgressCallback | None = None,
) -> Verification:
    """As `verify`, for a source that is already open. A rank's file is compared with its share of `model`."""
    opened = file if isinstance(file, GgufFile) else open_gguf(file)
    if opened.architecture != model.architecture:
        problem = (
            f"the file's architecture is {opened.architecture!r}, and the source's {model.architecture!r}"
        )
        check = Check(name="architecture", summary=model.architecture, problems=(problem,))
        return Verification(path=opened.paths[0], checks=(check,), tensors=(), notes=())
    if (rank := sharding.read_rank(opened.metadata, opened.paths[0])) is not None:
        model = sharding.rank_model(model, rank)
    notes: list[str] = []
    checks = [
        check_hyperparameters(model.architecture, opened.metadata, model.metadata, notes),
        *check_vocabulary(opened.metadata, model.metadata, notes, exact_pre=exact_pre),
    ]
    tensors: list[TensorCheck] = []
    if model.tensors or opened.tensors:
        pairs, problems = paired(opened, model.tensors)
        checks.append(
            Check(name="tensors", summary=f"{len(model.tensors)} names and shapes", problems=problems)
        )
        rounding = rounding_of(opened.metadata)
        tensors, faults = WeightComparison(model.stored, rounding, threads).run(pairs, progress)
        checks.append(
            Check(name="weights", summary=_summary(pairs, tensors, rounding), problems=tuple(faults))
        )
    elif (spare := opened.size - sum(header.data_offset for header in opened.headers)) > 0:
        problem = f"the file lists no tensors, yet {spare:,} bytes follow its header"
        checks.append(Check(name="tensors", summary="", problems=(problem,)))
    else:
        notes.append("The file holds a vocabulary and no tensors, so no weights were compared.")
    return Verification(
        path=opened.paths[0], checks=tuple(checks), tensors=tuple(tensors), notes=tuple(notes)
    )


def load_like(
    opened: GgufFile, source: Any, pre_tokenizer: str | None, options: dict[str, Any], notes: list[str]
) -> Model:
    """The source, under the options of conversion that the file shows signs of."""
    stated_pre = opened.metadata.get("tokenizer.ggml.pre")
    mtp_layers = opened.metadata.get(f"{opened.architecture}.nextn_predict_layers")
    options = options | {
        "vocab_only": not opened.tensors,
        "fuse_gate_up_exps": any(".ffn_gate_up_exps." in name for name in opened.tensors),
        "mtp": any(".nextn." in name for name in opened.tensors)
        or (type(mtp_layers) is int and mtp_layers > 0),
    }
    try:
        model = load_model(source, pre_tokenizer=pre_tokenizer, **options)
    except UnsupportedError:
        # An unrecognised pre-tokenizer converts only under an override, and the file names it.
        if pre_tokenizer is not None or not isinstance(stated_pre, str) or stated_pre == "default":
            raise
        model = load_model(source, pre_tokenizer=stated_pre, **options)
        notes.append(
            f"The source splits text in a way that we do not recognise, so the file's pre-tokenizer "
            f"{stated_pre!r} is taken on trust. --logits compares the token ids of a prompt."
        )
    return _trimmed_like(opened, model)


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
    pairs = []
    problems = [f"{name} is missing from the file" for name in views if name not in opened.tensors]
    for name, tensor in opened.tensors.items():
        view = views.get(name)
        if view is None:
            problems.append(f"{name} is not in the source")
        elif significant_axes(tensor.shape) != significant_axes(view.shape):
            problems.append(f"{name} has the shape {list(tensor.shape)}, not {list(view.shape)}")
        else:
            pairs.append(Pair(name, tensor, view))
    return pairs, tuple(problems)


def _summary(pairs: list[Pair], tensors: list[TensorCheck], rounding: Rounding) -> str:
    matrices = sum(len(pair.tallies) for pair in pairs)
    worst = max(tensors, key=lambda tensor: tensor.error, default=None)
    if worst is None or worst.error == 0:
        return f"{matrices:,} matrices and vectors, all exact"
    bound = "" if rounding is Rounding.NEAREST else f" (bounds for {rounding.value} rounding)"
    return f"{matrices:,} matrices and vectors, relative error up to {worst.error:.3g} in {worst.type}{bound}"
