"""Lays the added tokens over a vocabulary, and fits the result to the model's embedding."""

import re
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
from gguf import TokenType
from numpy.typing import NDArray

from ggufsmith.errors import SourceError
from ggufsmith.vocab.kinds import wordpiece
from ggufsmith.vocab.tokenizer_config import Settings
from ggufsmith.vocab.vocabulary import (
    ADDED_SCORE,
    PADDING_SCORE,
    SENTENCEPIECE,
    SPACE_MARK,
    UNIGRAM,
    WORDPIECE,
    AddedToken,
    Vocabulary,
    padding_text,
    quoted,
)

MAX_TOKENS = 1 << 24

# Publishers often leave these unmarked, though they are markup that must not show in the output.
_LOOKS_SPECIAL = re.compile(r"<\|.*\|>|<｜.*｜>|<unused.*>|<pad>|<mask>|<2mass>|\[@BOS@\]", re.DOTALL)
# A text model may lack the row of a token that only stands in for a picture or a sound.
_MEDIA_PLACEHOLDER = re.compile(r"<.*(image|audio|video|vision).*>")
_USUAL_PADDING = 4096


@dataclass(frozen=True)
class TokenTable:
    """One entry for each row of the embedding. `ids` is keyed by the tokenizer's spelling."""

    tokens: list[str]
    types: NDArray[np.int32]
    ids: dict[str, int]
    scores: NDArray[np.float32] | None


def token_table(vocabulary: Vocabulary, settings: Settings, rows: int) -> TokenTable:
    if rows > MAX_TOKENS:
        raise SourceError(f"vocab_size is {rows}, over the limit of {MAX_TOKENS}. Correct config.json.")
    added = _merge_added(vocabulary, settings, rows)
    _fit(vocabulary, added, settings, rows)

    ids = vocabulary.ids
    slots: list[str | None] = [None] * rows
    for text, number in ids.items():
        slots[number] = text
    tokens = [padding_text(number) if text is None else text for number, text in enumerate(slots)]
    types = np.full(rows, TokenType.NORMAL, np.int32)
    padding = [
        number for number, text in enumerate(tokens) if "[PAD" in text and text == padding_text(number)
    ]
    types[padding] = TokenType.UNUSED
    for number, kind in vocabulary.types.items():
        if number < rows:
            types[number] = kind
    for token in added.values():
        if token.text in settings.family.visible:
            types[token.id] = TokenType.USER_DEFINED
        elif token.special or _LOOKS_SPECIAL.fullmatch(token.text):
            types[token.id] = TokenType.CONTROL
        elif types[token.id] != TokenType.BYTE:
            types[token.id] = TokenType.USER_DEFINED

    scores = None
    if vocabulary.model == WORDPIECE:
        tokens = wordpiece.spelled(tokens, types.tolist())
    elif vocabulary.model in (SENTENCEPIECE, UNIGRAM):
        scores = np.array(
            [vocabulary.scores.get(number, PADDING_SCORE) for number in range(rows)], np.float32
        )
        scores[[token.id for token in added.values()]] = ADDED_SCORE
        # llama.cpp looks for these in the raw text, before it marks the spaces.
        for number in np.flatnonzero(types == TokenType.USER_DEFINED).tolist():
            spaced = tokens[number].replace(SPACE_MARK, " ")
            if spaced not in ids:
                tokens[number] = spaced
    _check_texts(tokens, vocabulary.origin)
    _note_strippers(added, settings)
    return TokenTable(tokens, types, ids, scores)


def _merge_added(vocabulary: Vocabulary, settings: Settings, rows: int) -> dict[str, AddedToken]:
    """Enters the added tokens of every file in `vocabulary.ids`, and returns them by text."""
    ids = vocabulary.ids
    added: dict[str, AddedToken] = {}
    stated = [token for token in (*vocabulary.added, *settings.added_tokens()) if token.text]
    wanted = {token.id for token in stated}
    owners = {number: text for text, number in ids.items() if number in wanted}
    for token in stated:
        if token.text not in ids:
            owner = owners.get(token.id)
            if owner is not None and vocabulary.ids_are_final:
                raise SourceError(
                    f"{token.origin} gives the id {token.id} to {quoted([token.text])}, but in "
                    f"{vocabulary.origin} it belongs to {quoted([owner])}. Use the files of one tokenizer, "
                    "or rename the token in all of them."
                )
            if owner is not None:
                del ids[owner]
                added.pop(owner, None)
            ids[token.text], owners[token.id] = token.id, token.text
        special = token.special or (token.text in added and added[token.text].special)
        added[token.text] = replace(token, id=ids[token.text], special=special)

    roles = settings.role_tokens()
    next_id = max(ids.values()) + 1
    for text in (*roles.values(), *settings.other_special_tokens()):
        if text in added:
            added[text] = replace(added[text], special=added[text].special or text in roles.values())
        elif text in ids:
            # A borrowed character, such as "!" for padding, must stay visible in the output.
            if len(text) > 1 and ids[text] not in vocabulary.types:
                added[text] = AddedToken(ids[text], text, True, settings.origin)
        elif next_id < rows or text == roles.get("eos"):
            # transformers appends a special token that the vocabulary lacks.
            ids[text], added[text] = next_id, AddedToken(next_id, text, True, settings.origin)
            next_id += 1
        else:
            settings.ctx.note(
                f"{settings.origin} names {quoted([text])}, which the model lacks. It is left out."
            )
    return added


def _fit(vocabulary: Vocabulary, added: dict[str, AddedToken], settings: Settings, rows: int) -> None:
    ids = vocabulary.ids
    size = max(ids.values()) + 1
    if rows - size > max(_USUAL_PADDING, rows // 8):
        settings.ctx.note(
            f"{vocabulary.origin} has {size} tokens for the {rows} rows of the model's embedding. "
            "The rest are written as padding: check that this is the model's own tokenizer."
        )
    if size <= rows:
        return
    beyond = [text for text, number in ids.items() if number >= rows]
    # SentencePiece models come with no padding token, so one is often added and never trained.
    padding = settings.role_tokens().get("pad") if vocabulary.model == SENTENCEPIECE else None
    if padding == settings.role_tokens().get("eos"):
        padding = None
    needed = [
        text
        for text in beyond
        if not (text in added and (text == padding or _MEDIA_PLACEHOLDER.fullmatch(text)))
    ]
    if needed:
        raise SourceError(
            f"The tokenizer does not fit the model: {vocabulary.origin} and its added tokens have ids up to "
            f"{size - 1}, but the embedding has {rows} rows (vocab_size), and none for {quoted(needed)}. "
            "Use the model's own tokenizer or, if tokens were added, call resize_token_embeddings and save "
            "the model again."
        )
    settings.ctx.note(f"The embedding has no row for {quoted(beyond)}: left out of the vocabulary.")
    for text in beyond:
        del ids[text], added[text]


def _check_texts(tokens: list[str], origin: str) -> None:
    """llama.cpp aborts on two equal tokens, and reads each only up to a NUL."""
    joined = "".join(tokens)
    try:
        joined.encode()
    except UnicodeEncodeError as error:
        raise SourceError(f"{origin} has a token that is not valid Unicode. Save it again.") from error
    seen = [text for token in tokens if (text := token.partition("\0")[0])] if "\0" in joined else tokens
    if len(set(seen)) != len(seen):
        twice = [text for text, count in Counter(seen).items() if count > 1]
        raise SourceError(f"{origin}: llama.cpp would see {quoted(twice)} twice, and abort. Rename one.")


def _note_strippers(added: dict[str, AddedToken], settings: Settings) -> None:
    texts = [text for text, token in added.items() if token.minds_neighbours]
    if texts:
        settings.ctx.note(
            f"GGUF cannot record lstrip, rstrip or single_word, which are set for {quoted(texts)}: ids may "
            "differ next to those tokens. (llama.cpp strips after them if the model's name holds 'phi-3'.)"
        )
