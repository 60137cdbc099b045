"""A checkpoint's tokenizer as GGUF metadata."""

import re
from collections.abc import Mapping
from typing import Any

from ggufsmith.errors import UsageError
from ggufsmith.source.files import Files
from ggufsmith.vocab.added import token_table
from ggufsmith.vocab.pre_tokenizers import check_override
from ggufsmith.vocab.readers import read_vocabulary
from ggufsmith.vocab.special import special_metadata
from ggufsmith.vocab.templates import template_metadata
from ggufsmith.vocab.tokenizer_config import Settings
from ggufsmith.vocab.tokenizer_json import BYTE_PIECES
from ggufsmith.vocab.vocabulary import BYTE_LEVEL, PREFIX, Vocabulary

_ADD_SPACE = PREFIX + "add_space_prefix"
# For these, llama.cpp's converter writes that key even beside a byte-level vocabulary.
_LLAMA_LIKE = ("llama", "granite", "granitemoe", "smollm3")
_PHI3_TOKENS = ("<unk>", "<s>", "</s>", "<|endoftext|>")


def vocabulary_metadata(
    files: Files,
    config: Mapping[str, Any],
    *,
    vocab_size: int,
    architecture: str,
    pre_tokenizer: str | None = None,
    notes: list[str],
) -> dict[str, Any]:
    """The `tokenizer.*` keys, with a token for each of the embedding's `vocab_size` rows."""
    if pre_tokenizer is not None:
        check_override(pre_tokenizer, notes)
    settings = Settings(files, config)
    vocabulary = read_vocabulary(settings, architecture, pre_tokenizer, notes)
    if vocabulary.model != BYTE_LEVEL and pre_tokenizer not in (None, "default"):
        raise UsageError(
            f"{vocabulary.origin} is a SentencePiece vocabulary, with which llama.cpp uses no pre-tokenizer. "
            "Leave out --pre-tokenizer."
        )
    table = token_table(vocabulary, settings, vocab_size, notes)

    metadata: dict[str, Any] = {
        PREFIX + "model": vocabulary.model,
        PREFIX + "pre": vocabulary.pre,
        PREFIX + "tokens": table.tokens,
    }
    if table.scores is not None:
        metadata[PREFIX + "scores"] = table.scores
    metadata[PREFIX + "token_type"] = table.types
    if vocabulary.model == BYTE_LEVEL:
        metadata[PREFIX + "merges"] = vocabulary.merges
        metadata |= _byte_level_spacing(settings, architecture, notes)
    else:
        metadata |= _sentencepiece_spacing(vocabulary, settings, notes)
    metadata |= special_metadata(vocabulary, table, settings, architecture, notes)
    metadata |= template_metadata(settings, notes)
    metadata |= vocabulary.extra_keys
    if (clean_spaces := settings.flag("clean_up_tokenization_spaces")) is not None:
        metadata[PREFIX + "clean_spaces"] = clean_spaces
    return metadata


def keep_name_loadable(metadata: dict[str, Any], notes: list[str]) -> None:
    """llama.cpp takes any model with "phi3" in its name for Phi-3, and fails if it lacks Phi-3's tokens."""
    name, tokens = metadata.get("general.name"), metadata.get(PREFIX + "tokens")
    if not isinstance(name, str) or not isinstance(tokens, list):
        return
    spaced = re.sub("(?ai)(phi)-?3", r"\1 3", name)
    if spaced != name and not all(text in tokens for text in _PHI3_TOKENS):
        metadata["general.name"] = spaced
        notes.append(
            f"The model is named {spaced!r}: llama.cpp would not load it as {name!r}, "
            "a name that makes it look for Phi-3's tokens."
        )


def _byte_level_spacing(settings: Settings, architecture: str, notes: list[str]) -> dict[str, bool]:
    stated = settings.flag("add_prefix_space")
    if stated:
        notes.append(
            f"{settings.origin} sets add_prefix_space, but llama.cpp puts no space before a byte-level text. "
            "Begin the prompt with one if the model expects it."
        )
    return {_ADD_SPACE: False} if stated is not None and architecture in _LLAMA_LIKE else {}


def _sentencepiece_spacing(vocabulary: Vocabulary, settings: Settings, notes: list[str]) -> dict[str, bool]:
    if not all(piece in vocabulary.ids for piece in BYTE_PIECES):
        notes.append(
            f"{vocabulary.origin} has no byte fallback: llama.cpp fails on any character outside it."
        )
    stated = settings.flag("add_prefix_space")
    adds_space = vocabulary.adds_space if stated is None else stated
    if adds_space and vocabulary.extra_keys.get(PREFIX + "metaspace.prepend_scheme") == "first":
        notes.append(
            "llama.cpp puts a space after each special token, and this tokenizer only at the start: "
            "ids differ right after special tokens."
        )
    return {} if adds_space and stated is None else {_ADD_SPACE: adds_space}
