"""BPE as SentencePiece has it: scored pieces, a mark for each space, and bytes to fall back on."""

from collections.abc import Mapping
from typing import Any

from gguf import TokenType

from ggufsmith.errors import UnsupportedError
from ggufsmith.vocab.merges import pairs_from_ranks
from ggufsmith.vocab.sentencepiece_model import TOKENIZER_MODEL, sentencepiece_bytes
from ggufsmith.vocab.stored import Restored, StoredTokens, bpe_model, stored_flag, stored_numbers
from ggufsmith.vocab.tokenizer_config import Settings
from ggufsmith.vocab.vocabulary import BYTE_PIECES, KEYS, PREFIX, SPACE_MARK, Vocabulary


def keys(vocabulary: Vocabulary, settings: Settings) -> dict[str, Any]:
    if SPACE_MARK not in vocabulary.ids and not all(
        f"<0x{byte:02X}>" in vocabulary.ids for byte in SPACE_MARK.encode()
    ):
        raise UnsupportedError(
            f"{vocabulary.origin} has no token for a space and no byte fallback, so llama.cpp would fail on "
            "ordinary text. Check that this is the model's own tokenizer."
        )
    if not all(piece in vocabulary.ids for piece in BYTE_PIECES):
        settings.ctx.note(
            f"{vocabulary.origin} has no byte fallback: llama.cpp fails on any character outside it."
        )
    stated = settings.flag("add_prefix_space")
    adds_space = vocabulary.adds_space if stated is None else stated
    if adds_space and vocabulary.extra_keys.get(PREFIX + "metaspace.prepend_scheme") == "first":
        settings.ctx.note(
            "llama.cpp puts a space after each special token, and this tokenizer only at the start: "
            "ids differ right after special tokens."
        )
    return {} if adds_space and stated is None else {KEYS.ADD_PREFIX: adds_space}


def restore(metadata: Mapping[str, Any], tokens: StoredTokens) -> Restored:
    adds_space = stored_flag(metadata, KEYS.ADD_PREFIX, True)
    scores = [float(score) for score in stored_numbers(metadata, KEYS.SCORES, len(tokens.texts), 0)]
    model = model_with_fallback(tokens)
    ordinary = [number for number in range(tokens.own) if tokens.types[number] == TokenType.NORMAL]
    ranked = (tokens.texts[number] for number in sorted(ordinary, key=lambda number: -scores[number]))
    model["merges"] = list(pairs_from_ranks(ranked, model["vocab"]))

    files = _sentencepiece_file(tokens, scores, adds_space)
    return Restored(parts_around(model, adds_space=adds_space), True, {"add_prefix_space": adds_space}, files)


def model_with_fallback(tokens: StoredTokens) -> dict[str, Any]:
    unknown = tokens.roles.get("unk", tokens.own)
    return bpe_model(
        tokens,
        unk_token=tokens.texts[unknown] if unknown < tokens.own else None,
        fuse_unk=True,
        byte_fallback=True,
    )


def parts_around(model: dict[str, Any], *, adds_space: bool) -> dict[str, Any]:
    normalizers: list[dict[str, Any]] = [
        {"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK}
    ]
    decoders: list[dict[str, Any]] = [
        {"type": "Replace", "pattern": {"String": SPACE_MARK}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if adds_space:
        normalizers.insert(0, {"type": "Prepend", "prepend": SPACE_MARK})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": None,
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": model,
    }


def _sentencepiece_file(tokens: StoredTokens, scores: list[float], adds_space: bool) -> dict[str, bytes]:
    """tokenizer.model keeps the scores, which tokenizer.json cannot. It needs an unknown piece."""
    roles = {role: number for role, number in tokens.roles.items() if number < tokens.own}
    if "unk" not in roles:
        return {}
    types = [TokenType.CONTROL if kind == TokenType.UNKNOWN else kind for kind in tokens.types[: tokens.own]]
    types[roles["unk"]] = TokenType.UNKNOWN
    texts = tokens.texts[: tokens.own]
    return {TOKENIZER_MODEL: sentencepiece_bytes(texts, scores[: tokens.own], types, roles, adds_space)}
