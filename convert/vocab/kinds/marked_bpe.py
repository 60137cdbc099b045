"""BPE as Gemma 4 has it: SentencePiece's space mark and bytes to fall back on, with a list of merges."""

from collections.abc import Mapping
from typing import Any

from ggufsmith.vocab.kinds import sentencepiece
from ggufsmith.vocab.merges import checked_pairs
from ggufsmith.vocab.stored import Restored, StoredTokens
from ggufsmith.vocab.tokenizer_config import Settings
from ggufsmith.vocab.vocabulary import KEYS, Vocabulary, quoted


def keys(vocabulary: Vocabulary, settings: Settings) -> dict[str, Any]:
    if mixed := [text for text in vocabulary.ids if "\n" in text and text.strip("\n")]:
        settings.ctx.note(
            f"llama.cpp splits text at line ends and {vocabulary.origin} does not: "
            f"it never produces {quoted(mixed)}."
        )
    return {KEYS.MERGES: vocabulary.merges, KEYS.ADD_PREFIX: False}


def restore(metadata: Mapping[str, Any], tokens: StoredTokens) -> Restored:
    model = sentencepiece.model_with_fallback(tokens)
    model["vocab"] = {text: number for number, text in enumerate(tokens.texts)}
    model["merges"] = list(checked_pairs(list(metadata.get(KEYS.MERGES, [])), model["vocab"], "The file"))
    return Restored(
        sentencepiece.parts_around(model, adds_space=False), True, {"add_prefix_space": False}, {}
    )
