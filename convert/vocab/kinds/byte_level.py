"""Byte-level BPE, as GPT-2 introduced it: a list of merges and a pre-tokenizer."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ggufsmith.errors import UnsupportedError
from ggufsmith.vocab.merges import checked_pairs
from ggufsmith.vocab.pre_tokenizers import pre_tokenizer_json, pre_tokenizer_named
from ggufsmith.vocab.stored import Restored, StoredTokens, bpe_model, stored_flag
from ggufsmith.vocab.tokenizer_config import Settings
from ggufsmith.vocab.vocabulary import KEYS, PREFIX, Vocabulary, quoted

# GLM's tokenizers set ignore_merges, though build 9222 does not under their names.
_GLM_PRE_TOKENIZERS = ("glm4", "glm5", "chatglm-bpe")


def keys(vocabulary: Vocabulary, settings: Settings) -> dict[str, Any]:
    pre_tokenizer = pre_tokenizer_named(vocabulary.pre)
    if pre_tokenizer and pre_tokenizer.cuts_by_case:
        settings.ctx.note(
            f"llama.cpp's pre-tokenizer {vocabulary.pre} cuts words at combining marks, and not at capitals "
            "outside ASCII: ids differ from the tokenizer's on Hindi, Tamil, Thai and the like."
        )
    stated = settings.flag("add_prefix_space")
    if stated:
        settings.ctx.note(
            f"{settings.origin} sets add_prefix_space, but llama.cpp puts no space before a byte-level text. "
            "Begin the prompt with one if the model expects it."
        )
    spacing = {KEYS.ADD_PREFIX: False} if stated is not None and settings.family.space_prefix_key else {}
    return {KEYS.MERGES: vocabulary.merges, **spacing}


def restore(metadata: Mapping[str, Any], tokens: StoredTokens) -> Restored:
    name = str(metadata.get(KEYS.PRE, "default"))
    pre_tokenizer = pre_tokenizer_named("llama-bpe" if name in _GLM_PRE_TOKENIZERS else name)
    if pre_tokenizer is None:
        raise UnsupportedError(
            f"The file's pre-tokenizer, {quoted([name])}, has no known equivalent in tokenizer.json."
        )
    model = bpe_model(tokens, ignore_merges=pre_tokenizer.ignore_merges)
    stored = metadata.get(KEYS.MERGES, [])
    everything = {text: number for number, text in enumerate(tokens.texts)}
    pairs = checked_pairs(list(stored) if isinstance(stored, np.ndarray) else stored, everything, "The file")
    model["merges"] = list(pairs)
    if any(everything[left + right] >= tokens.own for left, right in model["merges"]):
        model["vocab"] = everything
    parts = {
        "normalizer": {"type": "NFC"} if stored_flag(metadata, PREFIX + "normalizer.nfc", False) else None,
        "pre_tokenizer": pre_tokenizer_json(pre_tokenizer),
        "decoder": {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": True, "use_regex": True},
        "model": model,
    }
    return Restored(parts, pre_tokenizer.ignore_merges and name not in _GLM_PRE_TOKENIZERS, {}, {})
