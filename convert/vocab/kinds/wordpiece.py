"""WordPiece, as BERT has it: the longest piece that fits, with "##" before those that continue a word."""

from collections.abc import Sequence
from typing import Any

from gguf import TokenType

from ggufsmith.errors import SourceError, UnsupportedError
from ggufsmith.vocab.tokenizer_config import Settings
from ggufsmith.vocab.vocabulary import (
    PREFIX,
    SPACE_MARK,
    WORDPIECE,
    AddedToken,
    Vocabulary,
    checked_ids,
    padding_text,
    quoted,
    steps_of,
)

VOCAB_TXT = "vocab.txt"
LOWERCASE, STRIP_ACCENTS = PREFIX + "normalizer.lowercase", PREFIX + "normalizer.strip_accents"
_CONTINUES = "##"
_USUAL_TOKENS = {"unk": "[UNK]", "sep": "[SEP]", "pad": "[PAD]", "mask": "[MASK]", "cls": "[CLS]"}
_CLASSES = ("", "BertTokenizer", "DistilBertTokenizer", "ElectraTokenizer", "MobileBertTokenizer")
_WRONG_IDS = "so it would give the model wrong token ids"


def from_json(tokenizer: dict[str, Any], origin: str, settings: Settings) -> Vocabulary:
    model = tokenizer["model"]
    normalizers = steps_of(tokenizer.get("normalizer"), "normalizers", origin)
    steps = [
        step["type"]
        for step in normalizers + steps_of(tokenizer.get("pre_tokenizer"), "pretokenizers", origin)
    ]
    if (
        steps != ["BertNormalizer", "BertPreTokenizer"]
        or model.get("continuing_subword_prefix") != _CONTINUES
    ):
        raise UnsupportedError(
            f"{origin} is a WordPiece tokenizer with the steps {quoted(steps, 6)} and the prefix "
            f"{quoted([model.get('continuing_subword_prefix')])}. llama.cpp has only BERT's, {_WRONG_IDS}."
        )
    vocabulary = Vocabulary(WORDPIECE, origin, checked_ids(model.get("vocab"), origin), settings.ctx)
    _give_roles(vocabulary, {**_USUAL_TOKENS, "unk": str(model.get("unk_token"))})
    _read_normalizer(vocabulary, settings, normalizers[0])
    return vocabulary


def from_vocab_txt(settings: Settings) -> Vocabulary:
    origin = settings.files.describe(VOCAB_TXT)
    if settings.tokenizer_class not in _CLASSES or settings.flag("do_basic_tokenize") is False:
        raise UnsupportedError(
            f"{settings.origin}: {settings.tokenizer_class or 'the tokenizer'} does not split text as BERT's "
            f"does, and llama.cpp knows no other way for {origin}, {_WRONG_IDS}."
        )
    lines = (settings.files.text(VOCAB_TXT) or "").replace("\r\n", "\n").removesuffix("\n").split("\n")
    vocabulary = Vocabulary(
        WORDPIECE, origin, {text: at for at, text in enumerate(lines) if text}, settings.ctx
    )
    texts = _USUAL_TOKENS | settings.role_tokens() | {"cls": settings.token("cls") or _USUAL_TOKENS["cls"]}
    if lacking := [texts[role] for role in ("cls", "sep") if texts[role] not in vocabulary.ids]:
        raise SourceError(f"{origin} lacks {quoted(lacking)}. Download or save the tokenizer again.")
    _give_roles(vocabulary, texts)
    ids = vocabulary.ids
    vocabulary.added = [AddedToken(ids[text], text, True, origin) for text in texts.values() if text in ids]
    vocabulary.post_processor = {"type": "BertProcessing", "cls": [texts["cls"]], "sep": [texts["sep"]]}
    _read_normalizer(vocabulary, settings, {})
    return vocabulary


def _give_roles(vocabulary: Vocabulary, texts: dict[str, str]) -> None:
    if texts["unk"] not in vocabulary.ids:
        raise SourceError(
            f"{vocabulary.origin} lacks its unknown token, {quoted([texts['unk']])}. Save it again."
        )
    vocabulary.roles = {role: vocabulary.ids[text] for role, text in texts.items() if text in vocabulary.ids}


def _read_normalizer(vocabulary: Vocabulary, settings: Settings, step: dict[str, Any]) -> None:
    """BERT's tokenizer class lays its settings over those of tokenizer.json."""

    def flag(setting: str, key: str, default: bool) -> bool:
        stated = settings.flag(setting) if settings.tokenizer_class in _CLASSES else None
        return bool(next(value for value in (stated, step.get(key), default) if value is not None))

    lowers = flag("do_lower_case", "lowercase", True)
    strips = flag("strip_accents", "strip_accents", lowers)
    vocabulary.extra_keys |= {LOWERCASE: lowers, STRIP_ACCENTS: strips}
    if kept := " and ".join(["capitals"] * (not lowers) + ["accents"] * (not strips)):
        settings.ctx.note(
            f"The tokenizer keeps {kept}, which llama.cpp build 9222 always removes: it loads the file, and "
            "gives the model wrong token ids. Use a newer build."
        )
    if strips:
        settings.ctx.note(
            "llama.cpp strips accents in its own way: ids differ from the tokenizer's on Korean and Indic "
            "scripts and, in build 9222, on accents that are typed apart from their letters."
        )
    if not flag("tokenize_chinese_chars", "handle_chinese_chars", True):
        settings.ctx.note(
            "llama.cpp makes a word of each Chinese character, and this tokenizer does not: ids differ there."
        )


def keys(vocabulary: Vocabulary, settings: Settings) -> dict[str, Any]:
    if vocabulary.post_processor is None:
        raise UnsupportedError(
            f"{vocabulary.origin} puts no [CLS] and [SEP] around a text, and llama.cpp always does with "
            f"WordPiece, {_WRONG_IDS}. Check that this is the model's own tokenizer."
        )
    if words := [token.text for token in vocabulary.added if token.text.isalnum() and not token.special]:
        settings.ctx.note(
            f"llama.cpp finds the added tokens {quoted(words)} only at the start of a word, and the "
            "tokenizer anywhere: ids differ where one is part of a longer word."
        )
    return {}


def spelled(tokens: Sequence[str], types: Sequence[int]) -> list[str]:
    """llama.cpp marks the pieces that begin a word, not those that continue one."""

    def marked(text: str, kind: int) -> str:
        # Only the words among the added tokens go through the normalizer, and so are found in any case.
        if kind != TokenType.NORMAL and not (kind == TokenType.USER_DEFINED and text.isalnum()):
            return text
        continues = text.startswith(_CONTINUES) and text != _CONTINUES
        return text.removeprefix(_CONTINUES) if continues else SPACE_MARK + text

    texts = list(map(marked, tokens, types))
    others = {new for old, new in zip(tokens, texts, strict=True) if new.endswith(old)}
    # A piece that continues a word with the mark itself would pass for one that begins a word.
    return [
        padding_text(number) if new in others and not new.endswith(old) else new
        for number, (old, new) in enumerate(zip(tokens, texts, strict=True))
    ]
