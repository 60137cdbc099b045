"""Runs an embedding or reranking model in llama.cpp beside its source in transformers.

A vector's error is its squared difference from the source's, over the source's squared length.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ggufsmith.archs.families.bert import NO_PAIRS
from ggufsmith.archs.modules import POOLING_KEY, RANK
from ggufsmith.base.context import Context
from ggufsmith.commands.verify import llama_cpp, logits
from ggufsmith.commands.verify.verdict import Check
from ggufsmith.errors import UnsupportedError, UsageError
from ggufsmith.model.loading import Model
from ggufsmith.source.gguf_file import GgufFile
from ggufsmith.vocab.vocabulary import KEYS


def check_embeddings(
    opened: GgufFile, model: Model, prompt: str | None, ctx: Context, *, as_saved: bool
) -> list[Check]:
    from ggufsmith.runner.source_embeddings import source_embeddings, source_ids

    assert model.checkpoint is not None
    text, scores = logits.prompt_text(prompt), model.count(POOLING_KEY) == RANK
    name, longest = "scores" if scores else "embeddings", model.count("context_length")
    if model.declared and NO_PAIRS in model.declared.notes:
        # The prompt is a single text, so a pass says nothing of pairs.
        ctx.note(NO_PAIRS)
    # llama-debug adds the tokens at both ends only if there is one in front.
    framed = bool(model.metadata.get(KEYS.ADD_BOS))
    try:
        expected = source_ids(model.checkpoint, text, framed=framed)
    except UnsupportedError as error:
        ctx.note(f"The token ids were not compared: {error}")
        expected = None
    if expected and len(expected) > longest:
        raise UsageError(
            f"The prompt has {len(expected)} tokens, and the model takes {longest}. Give a shorter one."
        )
    ctx.report("Comparing embeddings", 0, 2, "runs")
    try:
        ids, found = llama_cpp.run_embedding(opened.paths[0], text, ctx.thread_count)
    except llama_cpp.Refusal as refusal:
        return [Check(name=name, summary="", problems=(f"llama.cpp could not run the file: {refusal}",))]
    checks = [logits.compare_ids(model, ids, expected)] if expected else []
    ctx.report("Comparing embeddings", 1, 2, "runs")
    # Both get llama.cpp's ids, so that a wrong tokenizer and wrong weights show apart.
    reference = source_embeddings(model, ids, scores=scores, as_saved=as_saved)
    ctx.report("Comparing embeddings", 2, 2, "runs")
    # llama-debug saves a whole vector's worth of numbers even where the first few are the scores.
    found = found[: reference.size] if scores else found
    bits = logits.narrowest_bits(opened)
    check = _compared(name, found, reference, bits, scores=scores)
    if bits < logits.PROVING_BITS and check.ok:
        check = replace(check, summary=f"{check.summary}; at {bits:.3g} bits this proves little")
    return [*checks, check]


def _compared(
    name: str, found: NDArray[np.float32], reference: NDArray[np.float32], bits: float, *, scores: bool
) -> Check:
    if found.size != reference.size:
        problem = f"llama.cpp gives {found.size:,} numbers, and the source {reference.size:,}"
        return Check(name=name, summary="", problems=(problem,))
    ours, theirs = found.astype(np.float64).reshape(reference.shape), reference.astype(np.float64)
    with np.errstate(all="ignore"):
        lengths = np.linalg.norm(theirs, axis=1)
        # A score may be near zero, and is then no less exact.
        errors = (
            np.linalg.norm(ours - theirs, axis=1) / (np.maximum(lengths, 1) if scores else lengths)
        ) ** 2
        cosine = np.min((ours * theirs).sum(axis=1) / (np.linalg.norm(ours, axis=1) * lengths))
    if not np.isfinite(errors).all():
        culprit = "transformers" if np.isfinite(ours).all() else "llama.cpp"
        return Check(name=name, summary="", problems=(f"{culprit} gives {name} that are not finite",))
    error, bound = float(np.quantile(errors, 0.75)), logits.bound_for(bits)
    detail = f"first score {ours[0, 0]:.4f} for {theirs[0, 0]:.4f}" if scores else f"cosine {cosine:.6f}"
    problem = f"the {name}' error is {error:.2g}, and {bits:.3g} bits a weight allow {bound:.2g}"
    return Check(
        name=name, summary=f"error {error:.2g}, {detail}", problems=() if error <= bound else (problem,)
    )
