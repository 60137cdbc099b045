"""A tokenizer in llama.cpp's terms, whichever files it was read from."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from gguf import Keys, TokenType

from ggufsmith.base.context import Context
from ggufsmith.base.wording import listed
from ggufsmith.errors import SourceError

KEYS = Keys.Tokenizer
PREFIX = "tokenizer.ggml."  # for the keys that the gguf package lacks
BYTE_LEVEL = "gpt2"
SENTENCEPIECE = "llama"
MARKED_BPE = "gemma4"
WORDPIECE = "bert"
UNIGRAM = "t5"
SPACE_MARK = "▁"
BYTE_PIECES = tuple(f"<0x{byte:02X}>" for byte in range(256))

ADDED_SCORE = -1000.0
PADDING_SCORE = -10000.0

# The GGUF key of each special token, by the stem that transformers gives it ("bos" for bos_token).
ROLE_KEYS = {
    "bos": KEYS.BOS_ID,
    "eos": KEYS.EOS_ID,
    "unk": KEYS.UNK_ID,
    "sep": KEYS.SEP_ID,
    "pad": KEYS.PAD_ID,
    "mask": KEYS.MASK_ID,
}


@dataclass(frozen=True)
class AddedToken:
    """A token that is matched whole in the text, before any splitting or merging."""

    id: int
    text: str
    special: bool
    origin: str
    # Whether it swallows the spaces beside it, or matches only as a whole word.
    minds_neighbours: bool = False
    # Whether it is looked for in the text after the normalizer, and normalised itself.
    normalized: bool = False


@dataclass
class Vocabulary:
    """Readers fill in the model's own tokens; `added.py` then lays the added ones over them."""

    model: str
    origin: str
    ids: dict[str, int]
    ctx: Context
    pre: str = "default"
    merges: list[str] = field(default_factory=list)
    scores: dict[int, float] = field(default_factory=dict)
    types: dict[int, TokenType] = field(default_factory=dict)  # NORMAL where absent
    added: list[AddedToken] = field(default_factory=list)
    roles: dict[str, int] = field(default_factory=dict)  # the file's own idea of bos, eos and unk
    post_processor: Mapping[str, Any] | None = None
    adds_space: bool = False
    ids_are_final: bool = True  # False where the settings may rename a placeholder piece
    extra_keys: dict[str, Any] = field(default_factory=dict)


def note_nfc(vocabulary: Vocabulary) -> None:
    vocabulary.extra_keys[PREFIX + "normalizer.nfc"] = True
    vocabulary.ctx.note(
        "The tokenizer normalises text to NFC, which llama.cpp build 9222 does not: "
        "ids differ on text with decomposed accents."
    )


def padding_text(number: int) -> str:
    """What stands for a row of the embedding that has no token."""
    return f"[PAD{number}]"


def is_id(value: object) -> bool:
    return type(value) is int and value >= 0


def checked_ids(vocab: object, origin: str) -> dict[str, int]:
    """`vocab`, once it is known to give each token an id of its own."""
    if not isinstance(vocab, dict) or not vocab:
        raise SourceError(f"{origin} holds no table of tokens and their ids. Download or save it again.")
    if set(map(type, vocab.values())) != {int} or min(vocab.values()) < 0:
        text = next(text for text, number in vocab.items() if not is_id(number))
        raise SourceError(
            f"{origin}: the id of token {quoted([text])} is not a whole number from 0 up. "
            "Download or save the tokenizer again."
        )
    if len(set(vocab.values())) != len(vocab):
        owners: dict[int, str] = {}
        for text, number in vocab.items():
            if owners.setdefault(number, text) != text:
                raise SourceError(
                    f"{origin}: tokens {quoted([owners[number], text])} share the id {number}. "
                    "Give each an id of its own."
                )
    return vocab


def quoted(texts: Iterable[object], shown: int = 3) -> str:
    """A few of `texts` for a message, escaped and cut short."""
    return listed([repr(text)[:80] for text in texts], shown)


def steps_of(node: object, children: str, origin: str) -> list[dict[str, Any]]:
    """The steps of a tokenizer.json component in order, with its Sequences opened."""
    steps, pending = [], [] if node is None else [node]
    while pending:
        step = pending.pop()
        if not isinstance(step, dict) or not isinstance(step.get("type"), str):
            raise SourceError(f"{origin}: one of its {children} has no type. Save the tokenizer again.")
        if step["type"] != "Sequence":
            steps.append(step)
        elif isinstance(step.get(children), list):
            pending.extend(reversed(step[children]))
        else:
            raise SourceError(f"{origin}: a Sequence has no list of {children}. Save the tokenizer again.")
    return steps
