"""Chooses among a checkpoint's tokenizer files, and reads the vocabulary from them."""

from ggufsmith.errors import SourceError
from ggufsmith.vocab import ranked_bytes
from ggufsmith.vocab.kinds import unigram, wordpiece
from ggufsmith.vocab.sentencepiece_model import TOKENIZER_MODEL, read_pieces, read_sentencepiece
from ggufsmith.vocab.tokenizer_config import Settings
from ggufsmith.vocab.tokenizer_json import (
    MERGES_TXT,
    TOKENIZER_JSON,
    VOCAB_JSON,
    model_kind,
    read_bpe,
    read_vocab_and_merges,
    with_added_tokens,
)
from ggufsmith.vocab.vocabulary import SENTENCEPIECE, Vocabulary


def read_vocabulary(settings: Settings) -> Vocabulary:
    """tokenizer.json decides wherever there is one, as it does in transformers."""
    files = settings.files
    names = set(files.names())
    if TOKENIZER_JSON in names:
        vocabulary = _read_tokenizer_json(settings)
        if vocabulary.model == SENTENCEPIECE and TOKENIZER_MODEL in names:
            _take_original_scores(vocabulary, settings)
        return vocabulary
    if VOCAB_JSON in names and (MERGES_TXT in names or TOKENIZER_MODEL not in names):
        return read_vocab_and_merges(settings)
    if ranked_bytes.TEKKEN_JSON in names:
        return ranked_bytes.read_tekken(settings)
    if TOKENIZER_MODEL in names:
        data = files.bytes(TOKENIZER_MODEL) or b""
        if ranked_bytes.looks_like_tiktoken(data):
            return ranked_bytes.read_tiktoken(settings, TOKENIZER_MODEL)
        return read_sentencepiece(data, settings)
    for name in sorted(names):
        if name == "tiktoken.model" or name.endswith(".tiktoken"):
            return ranked_bytes.read_tiktoken(settings, name)
    if wordpiece.VOCAB_TXT in names:
        return wordpiece.from_vocab_txt(settings)
    if unigram.FAIRSEQ_MODEL in names:
        return _read_fairseq(settings)

    if settings.tokenizer_class == ranked_bytes.DBRX_CLASS:
        raise SourceError(
            f"{settings.origin} names {ranked_bytes.DBRX_CLASS}, whose code downloads its "
            "vocabulary, and we run no checkpoint's code. "
            f"Put tiktoken's cl100k_base.tiktoken, or a {TOKENIZER_JSON}, beside it."
        )
    raise SourceError(
        f"There is no tokenizer: {files.describe(TOKENIZER_JSON)} is missing, and so are {TOKENIZER_MODEL}, "
        f"{VOCAB_JSON} with {MERGES_TXT}, {wordpiece.VOCAB_TXT}, {ranked_bytes.TEKKEN_JSON} and any "
        "tiktoken file. "
        "Copy the tokenizer files of the model, or of its base model, there."
    )


def _read_tokenizer_json(settings: Settings) -> Vocabulary:
    origin = settings.files.describe(TOKENIZER_JSON)
    tokenizer = settings.files.json_object(TOKENIZER_JSON) or {}
    kind = model_kind(tokenizer, origin)
    if kind not in ("WordPiece", "Unigram"):
        return read_bpe(tokenizer, origin, settings)
    read = wordpiece.from_json if kind == "WordPiece" else unigram.from_json
    return with_added_tokens(read(tokenizer, origin, settings), tokenizer)


def _read_fairseq(settings: Settings) -> Vocabulary:
    name = unigram.FAIRSEQ_MODEL
    origin = settings.files.describe(name)
    if settings.tokenizer_class != "XLMRobertaTokenizer":
        raise SourceError(
            f"{origin} does not say how its pieces are numbered, and {settings.origin} does not name "
            f"XLMRobertaTokenizer. Copy the model's {TOKENIZER_JSON} there."
        )
    _, model = read_pieces(settings.files.bytes(name) or b"", settings, name)
    return unigram.from_fairseq(model, origin, settings)


def _take_original_scores(vocabulary: Vocabulary, settings: Settings) -> None:
    """Prefers the scores and types of the tokenizer.model from which tokenizer.json was made."""
    origin = settings.files.describe(TOKENIZER_MODEL)
    try:
        original, _ = read_pieces(settings.files.bytes(TOKENIZER_MODEL) or b"", settings)
    except SourceError:
        settings.ctx.note(f"{origin} cannot be read, so {TOKENIZER_JSON} alone gives the vocabulary.")
        return
    added = {token.id for token in vocabulary.added}
    differences = vocabulary.ids.items() ^ original.ids.items()
    if any(number not in added for _, number in differences):
        settings.ctx.note(
            f"{origin} has other tokens than {TOKENIZER_JSON}, which transformers uses. So do we."
        )
        return
    vocabulary.scores, vocabulary.types, vocabulary.roles = original.scores, original.types, original.roles
