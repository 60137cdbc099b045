"""Reads tokenizer.json, and the vocab.json and merges.txt that came before it."""

import string
from typing import Any

from gguf import TokenType

from ggufsmith.errors import SourceError, UnsupportedError
from ggufsmith.vocab import pre_tokenizers
from ggufsmith.vocab.merges import checked_pairs, joined_merges
from ggufsmith.vocab.tokenizer_config import Settings, added_token
from ggufsmith.vocab.vocabulary import (
    BYTE_LEVEL,
    BYTE_PIECES,
    KEYS,
    MARKED_BPE,
    PREFIX,
    SENTENCEPIECE,
    SPACE_MARK,
    AddedToken,
    Vocabulary,
    checked_ids,
    note_nfc,
    quoted,
    steps_of,
)

TOKENIZER_JSON = "tokenizer.json"
VOCAB_JSON = "vocab.json"
MERGES_TXT = "merges.txt"
FORCE_HINT = "To write it all the same, as llama.cpp's converter does, pass --pre-tokenizer default."
_ORIGINAL_HINT = "Copy the base model's tokenizer files there."
_BYTE_SPACE = "Ġ"

# vocab.json does not record its pre-tokenizer; the tokenizer's class, or else the model's, has it built in.
_CLASS_PRE_TOKENIZERS = {
    "GPT2Tokenizer": "gpt-2",
    "RobertaTokenizer": "roberta-bpe",
    "Qwen2Tokenizer": "qwen2",
    "Qwen3_5Tokenizer": "qwen35",
}


def model_kind(tokenizer: dict[str, Any], origin: str) -> object:
    """Early versions of the tokenizers library wrote no type, and it tells them by their keys."""
    model = tokenizer.get("model")
    if not isinstance(model, dict):
        raise SourceError(f"{origin} has no model in it. Download or save the tokenizer again.")
    signs = {"merges": "BPE", "max_input_chars_per_word": "WordPiece", "unk_id": "Unigram"}
    return model.get("type") or next((kind for key, kind in signs.items() if key in model), None)


def with_added_tokens(vocabulary: Vocabulary, tokenizer: dict[str, Any]) -> Vocabulary:
    """Gives it the added tokens and the post-processor, which every kind of model has alike."""
    entries, origin = tokenizer.get("added_tokens") or [], vocabulary.origin
    if not isinstance(entries, list):
        raise SourceError(f"{origin}: added_tokens must be a list. Save the tokenizer again.")
    vocabulary.added = [
        added_token(entry.get("id") if isinstance(entry, dict) else None, entry, origin) for entry in entries
    ]
    _note_renumbered(vocabulary)
    vocabulary.post_processor = tokenizer.get("post_processor")
    return vocabulary


def read_bpe(tokenizer: dict[str, Any], origin: str, settings: Settings) -> Vocabulary:
    model = _bpe_model(tokenizer, origin)
    steps = steps_of(tokenizer.get("pre_tokenizer"), "pretokenizers", origin)
    normalizers = steps_of(tokenizer.get("normalizer"), "normalizers", origin)
    vocabulary = Vocabulary(BYTE_LEVEL, origin, checked_ids(model.get("vocab"), origin), settings.ctx)
    with_added_tokens(vocabulary, tokenizer)
    is_byte_level = any(step["type"] == "ByteLevel" for step in steps)
    if not is_byte_level and (model.get("byte_fallback") or any(map(_marks_spaces, normalizers + steps))):
        if not _spells_spaces_as(_BYTE_SPACE, SPACE_MARK, vocabulary):
            _as_sentencepiece(vocabulary, model, normalizers + steps, settings)
            if settings.family.pre == MARKED_BPE and not vocabulary.adds_space:
                vocabulary.model = vocabulary.pre = MARKED_BPE
                vocabulary.merges = joined_merges(model.get("merges"), vocabulary.ids, origin)
                # llama.cpp starts a text with BOS here, whatever the file says.
                vocabulary.extra_keys[KEYS.ADD_BOS] = True
            return vocabulary
        if settings.override in (None, "default"):
            raise SourceError(
                f"{origin} has byte-level tokens under SentencePiece's rules, so it loses every space. "
                f"transformers 5 saves that when the tokenizer_class is LlamaTokenizer. {_ORIGINAL_HINT} "
                f"{pre_tokenizers.OVERRIDE_HINT}"
            )
        normalizers = [step for step in normalizers if step["type"] != "Prepend" and not _marks_spaces(step)]
    elif is_byte_level and _spells_spaces_as(SPACE_MARK, _BYTE_SPACE, vocabulary):
        raise SourceError(
            f"{origin} has SentencePiece's tokens under byte-level rules, so it misreads every space. "
            f"It was saved by the wrong tokenizer class. {_ORIGINAL_HINT}"
        )

    vocabulary.merges = joined_merges(model.get("merges"), vocabulary.ids, origin)
    for step in normalizers:
        if step["type"] == "NFC":
            note_nfc(vocabulary)
        else:
            _lose_step(step, origin, settings, pre_tokenizers.OVERRIDE_HINT)
    vocabulary.pre = settings.override or pre_tokenizers.recognise(
        steps, vocabulary, ignore_merges=bool(model.get("ignore_merges")), usual_name=settings.family.pre
    )
    return vocabulary


def read_vocab_and_merges(settings: Settings) -> Vocabulary:
    files = settings.files
    origin = files.describe(VOCAB_JSON)
    text = files.text(MERGES_TXT)
    if text is None:
        raise SourceError(f"{origin} has no {MERGES_TXT} beside it. Copy that, or {TOKENIZER_JSON}, there.")
    lines = [line for line in map(str.strip, text.split("\n")) if line and not line.startswith("#version")]
    ids = checked_ids(files.json(VOCAB_JSON), origin)
    if not lines and sum(len(token) == 2 for token in ids) > 0:
        raise SourceError(f"{files.describe(MERGES_TXT)} holds no merges. Download or save it again.")

    if settings.tokenizer_class:
        name = _CLASS_PRE_TOKENIZERS.get(settings.tokenizer_class)
    else:
        name = settings.family.implied_pre
    if settings.flag("add_prefix_space"):
        name = None
    pre = settings.override or name
    if pre is None:
        raise UnsupportedError(
            f"{origin} does not say how text is split, and {settings.origin} names no tokenizer class that "
            f"llama.cpp can follow ({', '.join(_CLASS_PRE_TOKENIZERS)}, without add_prefix_space). "
            f"Copy the model's {TOKENIZER_JSON} there. {pre_tokenizers.OVERRIDE_HINT}"
        )
    vocabulary = Vocabulary(
        BYTE_LEVEL, origin, ids, settings.ctx, pre, joined_merges(lines, ids, files.describe(MERGES_TXT))
    )
    if name in ("qwen2", "qwen35"):
        note_nfc(vocabulary)
    elif name == "roberta-bpe":
        vocabulary.post_processor = {"type": "RobertaProcessing", "cls": ["<s>"], "sep": ["</s>"]}
        special = [text for text in ("<s>", "<pad>", "</s>", "<unk>", "<mask>") if text in ids]
        vocabulary.added = [AddedToken(ids[text], text, True, origin) for text in special]
    return vocabulary


def _spells_spaces_as(mark: str, other: str, vocabulary: Vocabulary) -> bool:
    """Whether words begin with `mark`, and none with `other`. A large vocabulary has both as characters."""

    def begins_words(space: str) -> bool:
        return any(space + letter in vocabulary.ids for letter in string.ascii_lowercase)

    lone = mark in vocabulary.ids and other not in vocabulary.ids
    return not begins_words(other) and (begins_words(mark) or lone)


def _bpe_model(tokenizer: dict[str, Any], origin: str) -> dict[str, Any]:
    kind = model_kind(tokenizer, origin)
    if kind != "BPE":
        raise UnsupportedError(
            f"{origin} holds a model of type {quoted([kind])}. Only BPE, WordPiece and Unigram tokenizers "
            "are converted. Check that this is the model's own tokenizer."
        )
    model: dict[str, Any] = tokenizer["model"]
    for key in ("continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(key):
            raise UnsupportedError(
                f"{origin} sets {key}, which llama.cpp's BPE lacks, so its token ids would be wrong. "
                "Check that this is the model's own tokenizer."
            )
    return model


def _note_renumbered(vocabulary: Vocabulary) -> None:
    """The tokenizers library ignores the stated id of a new token, and gives it the next one."""
    new = [token for token in vocabulary.added if token.text and token.text not in vocabulary.ids]
    stated = {token.text: token.id for token in new}
    moved = [text for number, text in enumerate(stated, len(vocabulary.ids)) if stated[text] != number]
    if moved:
        vocabulary.ctx.note(
            f"{vocabulary.origin} numbers its added tokens with a gap or out of order. The stated ids are "
            f"written, but transformers gives others to {quoted(moved)}: if the model was trained through "
            "transformers, load the tokenizer and save it again."
        )


def _note_normalized(vocabulary: Vocabulary) -> None:
    """Under a Prepend normalizer, such a token gets a space mark of its own in front."""
    if texts := [token.text for token in vocabulary.added if token.normalized]:
        vocabulary.ctx.note(
            f"{vocabulary.origin} finds {quoted(texts)} only after a space, which it takes with the token "
            "(normalized), and llama.cpp finds them anywhere: ids differ next to those tokens."
        )


def _lose_step(step: dict[str, Any], origin: str, settings: Settings, hint: str) -> None:
    problem = f"{origin}: llama.cpp cannot apply the tokenizer's {quoted([step['type']])} step"
    if settings.override is None:
        raise UnsupportedError(f"{problem}, so it would give the model wrong token ids. {hint}")
    settings.ctx.note(f"{problem}: ids differ on any text that the step changes.")


def _marks_spaces(step: dict[str, Any]) -> bool:
    if step["type"] == "Metaspace":
        return step.get("replacement") == SPACE_MARK
    replaces_space = step["type"] == "Replace" and step.get("pattern") in ({"String": " "}, {"Regex": " "})
    return replaces_space and step.get("content") == SPACE_MARK


def _as_sentencepiece(
    vocabulary: Vocabulary, model: dict[str, Any], steps: list[dict[str, Any]], settings: Settings
) -> None:
    """llama.cpp merges the pair whose result scores highest, so a token scores by its earliest merge."""
    vocabulary.model = SENTENCEPIECE
    ids, scores = vocabulary.ids, vocabulary.scores
    for left, right in checked_pairs(model.get("merges"), ids, vocabulary.origin):
        scores.setdefault(ids[left + right], -float(len(scores)))
    last = -float(len(scores))
    for number in ids.values():
        scores.setdefault(number, last)
    for piece in BYTE_PIECES:
        if piece in ids:
            vocabulary.types[ids[piece]], scores[ids[piece]] = TokenType.BYTE, 0.0
    unknown = model.get("unk_token")
    if isinstance(unknown, str) and unknown in ids:
        vocabulary.roles["unk"], vocabulary.types[ids[unknown]] = ids[unknown], TokenType.UNKNOWN

    if not any(map(_marks_spaces, steps)):
        _lose_step({"type": "plain spaces"}, vocabulary.origin, settings, FORCE_HINT)
    for step in steps:
        if step["type"] == "Metaspace" and _marks_spaces(step):
            _read_metaspace(vocabulary, step)
        elif step["type"] == "Prepend" and step.get("prepend") == SPACE_MARK:
            vocabulary.adds_space = True
            _note_normalized(vocabulary)
        elif step["type"] == "NFC":
            note_nfc(vocabulary)
        elif step["type"] == "Split" and step.get("pattern") == {"String": " "}:
            continue  # Gemma's: by then no space is left to split at.
        elif not _marks_spaces(step):
            _lose_step(step, vocabulary.origin, settings, FORCE_HINT)


def _read_metaspace(vocabulary: Vocabulary, step: dict[str, Any]) -> None:
    scheme = step.get("prepend_scheme")
    if isinstance(scheme, str):
        vocabulary.extra_keys[PREFIX + "metaspace.prepend_scheme"] = scheme
    vocabulary.adds_space |= scheme != "never" and step.get("add_prefix_space") is not False
    if step.get("split", True):
        spanning = [token for token in vocabulary.ids if SPACE_MARK in token[1:]]
        if spanning:
            vocabulary.ctx.note(
                f"{vocabulary.origin} splits text at spaces and llama.cpp does not: "
                f"it may produce {quoted(spanning)}, which the tokenizer never does."
            )
