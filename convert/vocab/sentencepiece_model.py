"""Reads and writes SentencePiece's tokenizer.model.

The library's processor shows neither user-defined pieces nor the normalizer, so this uses its ModelProto.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from gguf import TokenType

from ggufsmith.errors import SourceError, UnsupportedError
from ggufsmith.vocab.tokenizer_config import Settings
from ggufsmith.vocab.tokenizer_json import FORCE_HINT
from ggufsmith.vocab.vocabulary import SENTENCEPIECE, SPACE_MARK, Vocabulary, quoted

TOKENIZER_MODEL = "tokenizer.model"


def read_sentencepiece(data: bytes, settings: Settings) -> Vocabulary:
    vocabulary, model = read_pieces(data, settings)
    origin, trainer, normalizer = vocabulary.origin, model.trainer_spec, model.normalizer_spec
    if trainer.model_type != trainer.BPE or trainer.treat_whitespace_as_suffix:
        problem = f"{origin} is not a BPE model with leading spaces, and llama.cpp would tokenize it as one"
        if settings.override is None:
            raise UnsupportedError(f"{problem}, giving the model wrong token ids. {FORCE_HINT}")
        settings.ctx.note(f"{problem}: its ids will differ.")
    if normalizer.precompiled_charsmap or normalizer.remove_extra_whitespaces:
        settings.ctx.note(
            f"{origin} normalises text or squeezes its spaces, which llama.cpp does not: "
            "ids differ on any text that this changes."
        )
    vocabulary.adds_space = normalizer.add_dummy_prefix
    return vocabulary


def read_pieces(data: bytes, settings: Settings, name: str = TOKENIZER_MODEL) -> tuple[Vocabulary, Any]:
    """The pieces with their scores, types and roles, and the ModelProto that they are from."""
    from google.protobuf.message import DecodeError
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    origin = settings.files.describe(name)
    try:
        model = ModelProto.FromString(data)
        # Both specs come after the pieces, so a file that is cut short lacks them.
        is_whole = model.HasField("trainer_spec") and model.HasField("normalizer_spec")
        texts = [piece.piece for piece in model.pieces]
    except (DecodeError, UnicodeDecodeError):
        is_whole = False
    # protobuf hands over a text that is not UTF-8 as bytes.
    if not is_whole or set(map(type, texts)) != {str}:
        cause = "a git-lfs pointer" if data.startswith(b"version https:") else "damaged or cut short"
        raise SourceError(f"{origin} is no SentencePiece model: it is {cause}. Download it again.")

    vocabulary = Vocabulary(SENTENCEPIECE, origin, {}, settings.ctx, ids_are_final=False)
    for number, (text, piece) in enumerate(zip(texts, model.pieces, strict=True)):
        if vocabulary.ids.setdefault(text, number) != number:
            raise SourceError(f"{origin} lists the piece {quoted([text])} twice. Download it again.")
        vocabulary.scores[number] = piece.score
        # GGUF numbers the types as SentencePiece does. llama.cpp puts a space after each user-defined token,
        # and a lone character needs no protection.
        if piece.type != TokenType.NORMAL and not (piece.type == TokenType.USER_DEFINED and len(text) == 1):
            vocabulary.types[number] = TokenType(piece.type)
    roles = {role: getattr(model.trainer_spec, f"{role}_id") for role in ("unk", "bos", "eos")}
    vocabulary.roles = {role: number for role, number in roles.items() if 0 <= number < len(texts)}
    return vocabulary, model


def sentencepiece_bytes(
    tokens: Sequence[str],
    scores: Sequence[float],
    types: Sequence[int],
    roles: Mapping[str, int],
    space: bool,
) -> bytes:
    """A BPE tokenizer.model. `types` must hold exactly one unknown piece, at roles["unk"]."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec

    trainer = {"model_type": "BPE", "vocab_size": len(tokens), "byte_fallback": TokenType.BYTE in types}
    for role in ("unk", "bos", "eos", "pad"):
        trainer[f"{role}_id"] = roles.get(role, -1)
        trainer[f"{role}_piece"] = tokens[roles[role]] if role in roles else None
    normalizer = {"name": "identity", "add_dummy_prefix": space, "remove_extra_whitespaces": False}
    model = ModelProto(trainer_spec=trainer, normalizer_spec=normalizer)
    for text, score, kind in zip(tokens, scores, types, strict=True):
        model.pieces.add(piece=text.replace(" ", SPACE_MARK), score=score, type=kind)
    # protobuf sorts fields by number. Restored files have always held the trainer's in the order above.
    fields = (TrainerSpec(**{name: value}).SerializeToString() for name, value in trainer.items())
    before, _, after = model.SerializeToString().rpartition(model.trainer_spec.SerializeToString())
    return b"".join((before, *fields, after))
