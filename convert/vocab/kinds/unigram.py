"""SentencePiece's Unigram model, as XLM-R has it: the likeliest cut of a normalised text into pieces."""

import base64
from typing import Any

import numpy as np
from gguf import TokenType

from ggufsmith.errors import SourceError, UnsupportedError, reported_as
from ggufsmith.vocab.tokenizer_config import Settings
from ggufsmith.vocab.vocabulary import (
    KEYS,
    SPACE_MARK,
    UNIGRAM,
    AddedToken,
    Vocabulary,
    note_nfc,
    quoted,
    steps_of,
)

FAIRSEQ_MODEL = "sentencepiece.bpe.model"
_USUAL_TOKENS = {"bos": "<s>", "pad": "<pad>", "eos": "</s>", "unk": "<unk>", "sep": "</s>", "mask": "<mask>"}


def from_json(tokenizer: dict[str, Any], origin: str, settings: Settings) -> Vocabulary:
    model = tokenizer["model"]
    damaged = f"{origin} holds no list of scored pieces with an unknown one. Download or save it again"
    with reported_as(SourceError, LookupError, TypeError, ValueError, about=damaged):
        pieces = [(str(text), float(score)) for text, score in model["vocab"]]
        vocabulary = _scored(pieces, range(len(pieces))[model["unk_id"]], origin, settings)
    if model.get("byte_fallback"):
        settings.ctx.note(
            "llama.cpp has no byte fallback for a Unigram vocabulary: ids differ on any character outside it."
        )
    steps = steps_of(tokenizer.get("normalizer"), "normalizers", origin)
    steps += steps_of(tokenizer.get("pre_tokenizer"), "pretokenizers", origin)
    vocabulary.extra_keys[KEYS.REMOVE_EXTRA_WS] = False
    lost = [step["type"] for step in steps if not _follow(step, vocabulary)]
    if not any(step["type"] == "Metaspace" for step in steps):
        lost.append("plain spaces")
    if lost:
        problem = f"{origin}: llama.cpp cannot apply the tokenizer's {quoted(lost)} to a Unigram vocabulary"
        if settings.override is None:
            raise UnsupportedError(
                f"{problem}, so it would give the model wrong token ids. "
                "To write it all the same, pass --pre-tokenizer default."
            )
        settings.ctx.note(f"{problem}: ids differ on any text that this changes.")
    if vocabulary.extra_keys[KEYS.REMOVE_EXTRA_WS] and KEYS.PRECOMPILED_CHARSMAP not in vocabulary.extra_keys:
        settings.ctx.note(
            f"{origin} has no map of characters, without which llama.cpp does not take a tab or a line break "
            "for a space: ids may differ there."
        )
    return vocabulary


def from_fairseq(model: Any, origin: str, settings: Settings) -> Vocabulary:
    """XLM-R numbers the pieces of its SentencePiece `model` anew, with <pad> second and <mask> last."""
    if model.trainer_spec.model_type != model.trainer_spec.UNIGRAM:
        raise UnsupportedError(f"{origin} is no Unigram model. Copy the model's tokenizer.json beside it.")
    first = [(_USUAL_TOKENS[role], 0.0) for role in ("bos", "pad", "eos", "unk")]
    pieces = [*first, *((piece.piece, piece.score) for piece in model.pieces[3:]), ("<mask>", 0.0)]
    vocabulary = _scored(pieces, 3, origin, settings)
    vocabulary.added = [
        AddedToken(vocabulary.ids[text], text, True, origin) for text in _USUAL_TOKENS.values()
    ]
    vocabulary.post_processor = {"type": "RobertaProcessing", "cls": ["<s>"], "sep": ["</s>"]}
    vocabulary.adds_space = settings.flag("add_prefix_space") is not False
    vocabulary.extra_keys[KEYS.REMOVE_EXTRA_WS] = True
    _keep_map(vocabulary, model.normalizer_spec.precompiled_charsmap)
    return vocabulary


def _scored(pieces: list[tuple[str, float]], unknown: int, origin: str, settings: Settings) -> Vocabulary:
    ids = {text: number for number, (text, _) in enumerate(pieces)}
    vocabulary = Vocabulary(UNIGRAM, origin, ids, settings.ctx)
    vocabulary.scores = {number: score for number, (_, score) in enumerate(pieces)}
    vocabulary.roles = {role: ids[text] for role, text in _USUAL_TOKENS.items() if text in ids}
    vocabulary.roles["unk"], vocabulary.types[unknown] = unknown, TokenType.UNKNOWN
    return vocabulary


def _follow(step: dict[str, Any], vocabulary: Vocabulary) -> bool:
    """Records a step of the normalizer or pre-tokenizer, if llama.cpp has its like."""
    kind = step["type"]
    if kind == "Precompiled":
        with reported_as(SourceError, TypeError, ValueError, about=f"{vocabulary.origin} is damaged"):
            _keep_map(vocabulary, base64.b64decode(step.get("precompiled_charsmap") or "", validate=True))
    elif kind == "Metaspace" and step.get("replacement") == SPACE_MARK:
        never = step.get("prepend_scheme") == "never" or step.get("add_prefix_space") is False
        vocabulary.adds_space = not never
    elif kind in ("WhitespaceSplit", "Strip") or (
        kind == "Replace" and step.get("pattern") == {"Regex": " {2,}"}
    ):
        vocabulary.extra_keys[KEYS.REMOVE_EXTRA_WS] = True
    elif kind == "NFC":
        note_nfc(vocabulary)
    else:
        return False
    return True


def _keep_map(vocabulary: Vocabulary, character_map: bytes) -> None:
    if character_map:
        vocabulary.extra_keys[KEYS.PRECOMPILED_CHARSMAP] = np.frombuffer(character_map, np.uint8)


def keys(vocabulary: Vocabulary, settings: Settings) -> dict[str, Any]:
    if vocabulary.extra_keys[KEYS.REMOVE_EXTRA_WS] and not vocabulary.adds_space:
        settings.ctx.note(
            "llama.cpp puts a space before the text whenever it squeezes spaces, and this tokenizer "
            "does not: ids differ on the first word."
        )
    return {KEYS.ADD_PREFIX: vocabulary.adds_space}
