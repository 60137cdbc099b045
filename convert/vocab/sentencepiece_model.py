"""Reads and writes SentencePiece's tokenizer.model.

The sentencepiece library shows neither user-defined pieces nor the normalizer's settings without the
protobuf package, and the few fields that matter here are simple to take from the wire format.
"""

import struct
from collections.abc import Iterator, Mapping, Sequence

from ggufsmith.errors import SourceError, UnsupportedError
from ggufsmith.vocab.tokenizer_json import FORCE_HINT
from ggufsmith.vocab.vocabulary import SENTENCEPIECE, SPACE_MARK, TokenType, Vocabulary, quoted

TOKENIZER_MODEL = "tokenizer.model"

# Field numbers in sentencepiece_model.proto.
_PIECES, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _TYPE = 1, 2, 3
_MODEL_TYPE, _VOCAB_SIZE, _SPACE_AS_SUFFIX, _BYTE_FALLBACK = 3, 4, 24, 35
_ROLE_IDS = {"unk": (40, 0), "bos": (41, 1), "eos": (42, 2), "pad": (43, -1)}  # field, default
_ROLE_PIECES = {"unk": 45, "bos": 46, "eos": 47, "pad": 48}
_NAME, _CHARACTER_MAP, _DUMMY_PREFIX, _REMOVE_EXTRA_SPACES = 1, 2, 3, 4
_UNIGRAM, _BPE = 1, 2

_VARINT, _FIXED64, _SIZED, _FIXED32 = 0, 1, 2, 5
_FLOAT = struct.Struct("<f")


def read_sentencepiece(data: bytes, origin: str, override: str | None, notes: list[str]) -> Vocabulary:
    vocabulary = Vocabulary(SENTENCEPIECE, origin, {}, ids_are_final=False)
    specs: dict[int, dict[int, int | bytes]] = {}
    try:
        for field, value in _fields(data):
            if field == _PIECES:
                _add_piece(vocabulary, dict(_fields(_sized(value))))
            elif field in (_TRAINER, _NORMALIZER):
                specs[field] = dict(_fields(_sized(value)))
        # Both come after the pieces, so a file that is cut short lacks them.
        trainer, normalizer = specs[_TRAINER], specs[_NORMALIZER]
    except (ValueError, LookupError, struct.error) as error:
        cause = "a git-lfs pointer" if data.startswith(b"version https:") else "damaged or cut short"
        raise SourceError(f"{origin} is no SentencePiece model: it is {cause}. Download it again.") from error
    if not vocabulary.ids:
        raise SourceError(f"{origin} holds no pieces. Download it again.")

    if trainer.get(_MODEL_TYPE, _UNIGRAM) != _BPE or trainer.get(_SPACE_AS_SUFFIX):
        problem = f"{origin} is not a BPE model with leading spaces, and llama.cpp would tokenize it as one"
        if override is None:
            raise UnsupportedError(f"{problem}, giving the model wrong token ids. {FORCE_HINT}")
        notes.append(f"{problem}: its ids will differ.")
    if normalizer.get(_CHARACTER_MAP) or normalizer.get(_REMOVE_EXTRA_SPACES, 1):
        notes.append(
            f"{origin} normalises text or squeezes its spaces, which llama.cpp does not: "
            "ids differ on any text that this changes."
        )
    vocabulary.adds_space = bool(normalizer.get(_DUMMY_PREFIX, 1))
    for role, (field, default) in _ROLE_IDS.items():
        number = trainer.get(field, default)
        if isinstance(number, int) and 0 <= number < len(vocabulary.ids) and role != "pad":
            vocabulary.roles[role] = number
    return vocabulary


def _add_piece(vocabulary: Vocabulary, piece: dict[int, int | bytes]) -> None:
    text, number = _sized(piece[_TEXT]).decode(), len(vocabulary.ids)
    if vocabulary.ids.setdefault(text, number) != number:
        raise SourceError(f"{vocabulary.origin} lists the piece {quoted([text])} twice. Download it again.")
    vocabulary.scores[number] = _FLOAT.unpack(_sized(piece.get(_SCORE, bytes(4))))[0]
    kind = piece.get(_TYPE, 1)
    if not isinstance(kind, int):
        raise ValueError("a piece's type is not a number")
    # The engine puts a space after each user-defined token, and a lone character needs no protection.
    if kind != TokenType.NORMAL and not (kind == TokenType.USER_DEFINED and len(text) == 1):
        vocabulary.types[number] = TokenType(kind)


def _sized(value: int | bytes) -> bytes:
    if isinstance(value, int):
        raise ValueError("a number stands where bytes belong")
    return value


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        byte = data[at]
        at += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, at
    raise ValueError("a number does not end")


def _fields(data: bytes) -> Iterator[tuple[int, int | bytes]]:
    at = 0
    while at < len(data):
        tag, at = _varint(data, at)
        if tag & 7 == _VARINT:
            value, at = _varint(data, at)
            yield tag >> 3, value
            continue
        size, at = _varint(data, at) if tag & 7 == _SIZED else ({_FIXED32: 4, _FIXED64: 8}[tag & 7], at)
        if at + size > len(data):
            raise ValueError("a field runs past the end")
        yield tag >> 3, data[at : at + size]
        at += size


def sentencepiece_bytes(
    tokens: Sequence[str],
    scores: Sequence[float],
    types: Sequence[int],
    roles: Mapping[str, int],
    space: bool,
) -> bytes:
    """A BPE tokenizer.model. `types` must hold exactly one unknown piece, at roles["unk"]."""
    pieces = b"".join(
        _field(
            _PIECES,
            _field(_TEXT, text.replace(" ", SPACE_MARK)) + _field(_SCORE, score) + _field(_TYPE, kind),
        )
        for text, score, kind in zip(tokens, scores, types, strict=True)
    )
    trainer = _field(_MODEL_TYPE, _BPE) + _field(_VOCAB_SIZE, len(tokens))
    trainer += _field(_BYTE_FALLBACK, TokenType.BYTE in types)
    for role, (field, _) in _ROLE_IDS.items():
        trainer += _field(field, roles.get(role, -1))
        if role in roles:
            trainer += _field(_ROLE_PIECES[role], tokens[roles[role]])
    normalizer = (
        _field(_NAME, "identity") + _field(_DUMMY_PREFIX, space) + _field(_REMOVE_EXTRA_SPACES, False)
    )
    return pieces + _field(_TRAINER, trainer) + _field(_NORMALIZER, normalizer)


def _field(number: int, value: int | float | str | bytes) -> bytes:
    if isinstance(value, float):
        return _encoded(number << 3 | _FIXED32) + _FLOAT.pack(value)
    if isinstance(value, int):
        return _encoded(number << 3 | _VARINT) + _encoded(value % 2**64)
    data = value.encode() if isinstance(value, str) else value
    return _encoded(number << 3 | _SIZED) + _encoded(len(data)) + data


def _encoded(value: int) -> bytes:
    groups = bytearray()
    while value >= 0x80:
        groups.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*groups, value])
