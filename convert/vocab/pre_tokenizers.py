"""Names a byte-level tokenizer's pre-tokenizer by its structure, and turns a name back into one."""

import unicodedata
from collections.abc import Sequence
from typing import Any

from ggufsmith.errors import UnsupportedError, UsageError
from ggufsmith.vocab.merges import unreachable_tokens
from ggufsmith.vocab.pre_tokenizer_table import (
    CONTRACTIONS,
    DIGIT,
    DIGITS,
    GPT2,
    LATER_NAMES,
    OTHER_NAMES,
    PRE_TOKENIZERS,
    PreTokenizer,
)
from ggufsmith.vocab.vocabulary import Vocabulary, quoted

OVERRIDE_HINT = "If you know which of llama.cpp's pre-tokenizers fits, name it with --pre-tokenizer."

# Other spellings that match the same text.
_SPELLINGS = (
    ("\r", r"\r"),
    ("\n", r"\n"),
    (r"(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])", CONTRACTIONS),
    (r"'(?i:[sdmt]|ll|ve|re)", CONTRACTIONS),
    (r"'(?:[sdmt]|ll|ve|re)", r"'s|'t|'re|'ve|'m|'ll|'d"),
    (r"\p{N}{1}", DIGIT),
    (r"[\p{Han}]+|", r"\p{Han}+|"),
    (r"\p{N}]?+\p{L}", r"\p{N}]?\p{L}"),
    (r"\p{N}]++[", r"\p{N}]+["),
    (r"|\s*[\r\n]|", r"|\s*[\r\n]+|"),
)


def pre_tokenizer_named(name: str) -> PreTokenizer | None:
    return next((pre_tokenizer for pre_tokenizer in PRE_TOKENIZERS if name in pre_tokenizer.names), None)


def check_override(name: str) -> None:
    """Refuses a name with which the file would not load."""
    if name not in (*OTHER_NAMES, *LATER_NAMES) and pre_tokenizer_named(name) is None:
        from difflib import get_close_matches

        known = [
            *(alias for pre_tokenizer in PRE_TOKENIZERS for alias in pre_tokenizer.names),
            *OTHER_NAMES,
            *LATER_NAMES,
        ]
        near = get_close_matches(name.lower(), known, n=3) or [
            pre_tokenizer.names[0] for pre_tokenizer in PRE_TOKENIZERS
        ]
        raise UsageError(
            f"llama.cpp has no pre-tokenizer named {quoted([name])}, and would not load the file. "
            f"Try {', '.join(near)}."
        )


def patterns_of(steps: Sequence[dict[str, Any]]) -> tuple[str, ...] | None:
    """The regexes by which `steps` cut a text, or None if they do anything else to it."""
    if not steps or steps[-1]["type"] != "ByteLevel" or steps[-1].get("add_prefix_space"):
        return None
    patterns = []
    for step in steps[:-1]:
        pattern = _pattern_of(step)
        if pattern is None:
            return None
        patterns.append(pattern)
    if steps[-1].get("use_regex", True):
        patterns.append(GPT2)
    return tuple(patterns)


def _pattern_of(step: dict[str, Any]) -> str | None:
    if step["type"] == "Digits":
        return DIGIT if step.get("individual_digits") else DIGITS
    pattern = step.get("pattern")
    regex = pattern.get("Regex") if isinstance(pattern, dict) else None
    if step["type"] != "Split" or not isinstance(regex, str):
        return None
    # Keeping only the matches loses nothing when the regex matches every character, as these do.
    keeps_matches = step.get("behavior") == "Removed" and step.get("invert") and regex.endswith(r"|\s+")
    return regex if step.get("behavior") == "Isolated" or keeps_matches else None


def _respelled(pattern: str) -> str:
    for other, ours in _SPELLINGS:
        pattern = pattern.replace(other, ours)
    # Editors and web pages have normalised many copies of DeepSeek's list of letters.
    return unicodedata.normalize("NFC", pattern)


def matching(patterns: Sequence[str] | None) -> list[PreTokenizer]:
    wanted = list(map(_respelled, patterns or ()))
    return [
        pre_tokenizer
        for pre_tokenizer in PRE_TOKENIZERS
        if list(map(_respelled, pre_tokenizer.patterns)) == wanted
    ]


def _matching_for(patterns: Sequence[str] | None, vocabulary: Vocabulary) -> list[PreTokenizer]:
    found = matching(patterns)
    if found or not patterns or patterns[-1] != DIGIT:
        return found
    # Where no token holds two digits, it is all one whether the last step parts them.
    joins_digits = any(len(token) > 1 and token.isascii() and token.isdigit() for token in vocabulary.ids)
    return [] if joins_digits else matching([*patterns[:-1], DIGITS])


def recognise(
    steps: Sequence[dict[str, Any]], vocabulary: Vocabulary, *, ignore_merges: bool, usual_name: str | None
) -> str:
    """The name under which llama.cpp cuts text as `steps` do."""
    candidates = _matching_for(patterns_of(steps), vocabulary)
    if not candidates:
        raise UnsupportedError(
            f"{vocabulary.origin}: llama.cpp has no pre-tokenizer known to split text as this one does "
            f"({_described(steps)}), so it would give the model wrong token ids. {OVERRIDE_HINT}"
        )
    pre_tokenizer = next((each for each in candidates if each.ignore_merges == ignore_merges), candidates[0])
    if pre_tokenizer.ignore_merges != ignore_merges:
        note_unreachable(vocabulary, pre_tokenizer)
    return usual_name if usual_name in pre_tokenizer.names else pre_tokenizer.names[0]


def note_unreachable(vocabulary: Vocabulary, pre_tokenizer: PreTokenizer) -> None:
    """For a tokenizer that disagrees with llama.cpp on ignore_merges, which only some words can show."""
    if words := unreachable_tokens(vocabulary):
        effect = "takes such a word whole" if pre_tokenizer.ignore_merges else "leaves such a word in pieces"
        vocabulary.ctx.note(
            f"{vocabulary.origin}: merging does not lead to {quoted(words)}. "
            f"llama.cpp's {pre_tokenizer.names[0]} {effect}, "
            "unlike this tokenizer (ignore_merges), so its ids differ on those words."
        )


def _described(steps: Sequence[dict[str, Any]]) -> str:
    def one(step: dict[str, Any]) -> str:
        if step["type"] == "ByteLevel" and step.get("add_prefix_space"):
            return "ByteLevel with add_prefix_space"
        return str(step["type"])[:40] + (f" {step['pattern']!r:.200}" if "pattern" in step else "")

    return ", then ".join(map(one, steps[:8])) or "no pre_tokenizer"


def pre_tokenizer_json(pre_tokenizer: PreTokenizer) -> dict[str, Any]:
    """The `pre_tokenizer` of a tokenizer.json that splits as `pre_tokenizer` does."""
    ends_as_gpt2 = pre_tokenizer.patterns[-1] == GPT2
    steps: list[dict[str, Any]] = [
        {"type": "Digits", "individual_digits": True}
        if pattern == DIGIT
        else {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in (pre_tokenizer.patterns[:-1] if ends_as_gpt2 else pre_tokenizer.patterns)
    ]
    last = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": ends_as_gpt2}
    return {"type": "Sequence", "pretokenizers": [*steps, last]} if steps else last
