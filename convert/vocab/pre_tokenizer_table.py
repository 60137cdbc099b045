"""The pre-tokenizers that llama.cpp has built in, each spelled as its publisher's tokenizer spells it.

llama.cpp's own regexes are rewritten for std::regex, so they cannot be compared with a tokenizer's.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class PreTokenizer:
    """`patterns` cut the text one after the other. All `names` give the same ids; the first is preferred."""

    names: tuple[str, ...]
    patterns: tuple[str, ...]
    ignore_merges: bool = False

    @property
    def cuts_by_case(self) -> bool:
        """llama.cpp's form of such a pattern knows case only in ASCII, and takes no mark for a letter."""
        return any(r"\p{Lu}" in pattern for pattern in self.patterns)


CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
DIGIT = r"\p{N}"
DIGITS = r"\p{N}+"
_THREE_DIGITS = r"\p{N}{1,3}"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_WORD = _LEAD + r"\p{L}+"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_SYMBOLS_AND_SLASHES = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_CJK_AND_HANGUL = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_CASED_LETTERS = (
    "A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-"
    "\u0373\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481"
    "\u048a-\u052f\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-"
    "\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57"
    "\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3"
    "\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124"
    "\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b"
    "\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-"
    "\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a\U00010400-\U0001044f\U000104b0"
    "-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2\U000118a0-\U000118df"
    "\U0001e900-\U0001e943"
)


def _either(*alternatives: str) -> str:
    return "|".join(alternatives)


def _cased_words(ending: str = "", without: str = "") -> str:
    """Words that end where a capital follows a small letter."""
    upper = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}" + without + "]"
    lower = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}" + without + "]"
    return f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"


_GPT4 = _either(CONTRACTIONS, _WORD, _THREE_DIGITS, _SYMBOLS, _SPACES)
_GPT4O = _either(_cased_words(CONTRACTIONS + "?"), _THREE_DIGITS, _SYMBOLS_AND_SLASHES, _SPACES)
_QWEN2 = _either(CONTRACTIONS, _WORD, DIGIT, _SYMBOLS, _SPACES)
_QWEN35 = _either(CONTRACTIONS, _LEAD + r"[\p{L}\p{M}]+", DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _SPACES)
_TEKKEN = _either(_cased_words(), DIGIT, _SYMBOLS_AND_SLASHES, _SPACES)
_SEED_CODER = _either(CONTRACTIONS, _WORD, DIGIT, r" ?[^\s\p{L}\p{N}\r\n]+", _SPACES)
_KIMI = _either(
    r"\p{Han}+", _cased_words(CONTRACTIONS + "?", r"&&[^\p{Han}]"), _THREE_DIGITS, _SYMBOLS, _SPACES
)
_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    _either(
        r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+""",
        r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
        r" ?[\p{P}\p{S}]+[\r\n]*",
        _SPACES,
    ),
)
_DEEPSEEK_LLM = (
    r"[\r\n]",
    rf"\s?[{_CASED_LETTERS}]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    _CJK_AND_HANGUL,
    DIGITS,  # The publisher takes them singly, to the same effect on its vocabulary.
)


def _row(names: str, *patterns: str, ignore_merges: bool = False) -> PreTokenizer:
    return PreTokenizer(tuple(names.split()), patterns, ignore_merges)


PRE_TOKENIZERS = (
    _row(
        "gpt-2 olmo mpt phi-2 jais trillion granite-docling exaone4 gigachat a.x-4.0 mellum modern-bert "
        "roberta-bpe jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code",
        GPT2,
    ),
    _row("smollm starcoder refact command-r codeshell exaone minerva-7b", DIGIT, GPT2),
    _row(
        "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano",
        _GPT4,
        ignore_merges=True,
    ),
    # glm4 ignores merges in later builds of llama.cpp, and not in 9222.
    _row("dbrx smaug-bpe glm4 chatglm-bpe", _GPT4),
    _row("qwen2 hunyuan stablelm2 deepseek-r1-qwen kormo f2llmv2 megrez grok-2 solar-open", _QWEN2),
    _row("qwen35", _QWEN35),
    _row("gpt-4o minimax-m2 llama4 kanana2", _GPT4O),
    # Build 9222 takes pixtral for llama-bpe, so only a user's wish gives a file that name.
    _row("tekken pixtral", _TEKKEN, ignore_merges=True),
    _row("kimi-k2", _KIMI),
    _row("seed-coder", _SEED_CODER),
    _row("deepseek-v3 hunyuan-dense joyai-llm", *_DEEPSEEK_V3),
    _row("deepseek-llm", *_DEEPSEEK_LLM),
    _row("deepseek-coder", r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK_AND_HANGUL, DIGIT),
)

# Names that --pre-tokenizer accepts though no structure is recognised as theirs.
OTHER_NAMES = """
    afmoe bailingmoe bailingmoe2 bloom chameleon default exaone-moe falcon gemma4 gpt3-finnish jais-2
    llada-moe poro-chat sarvam-moe superbpe tiny_aya viking youtu
""".split()  # noqa: SIM905

# Names that build 9222 refuses and later builds load.
LATER_NAMES = """
    cohere2moe domyn-edge domyn-small flint glm5 granite-embed-multi-311m granite-embed-multi-97m hy_v4
    inkling2 k2-horizon laguna mellum2 minicpm5 mmbert nemotron-3.5-embed soprano spark2_5 talkie
    tekken-num3 ufakzeka whitespace zonos3
""".split()  # noqa: SIM905
