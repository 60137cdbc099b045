"""Compares a file's tokens, special tokens and chat templates with its source's."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gguf import TokenType

from ggufsmith.base.context import Context
from ggufsmith.base.wording import listed
from ggufsmith.commands.verify.verdict import Check
from ggufsmith.gguf_io.header import MetaValue, type_name
from ggufsmith.gguf_io.header.values import brief, plain
from ggufsmith.vocab.pre_tokenizer_table import DIGIT, PreTokenizer
from ggufsmith.vocab.pre_tokenizers import pre_tokenizer_named
from ggufsmith.vocab.stops import llama_cpp_stop_ids
from ggufsmith.vocab.vocabulary import BYTE_LEVEL, KEYS, PREFIX, SENTENCEPIECE, UNIGRAM, WORDPIECE

Keys = Mapping[str, Any]

_TOKENS = PREFIX + "tokens"
_TYPES = PREFIX + "token_type"
_BOS = PREFIX + "bos_token_id"
_WORDPIECE_IDS = (KEYS.SEP_ID, KEYS.UNK_ID)
_TEMPLATE = "tokenizer.chat_template"
# The pre-tokenizers for which llama.cpp adds a bos token unless it is told not to.
_ADDING_BOS = (
    "llama3",
    "llama-v3",
    "llama-bpe",
    "falcon3",
    "falcon-h1",
    "pixtral",
    "midm-2.0",
    "lfm2",
    "tekken",
)
# Converters disagree on which of these an added token is. Text is matched against all of them alike.
_ADDED = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
# The keys that change the ids in only some kinds of vocabulary.
_SETTINGS = {
    SENTENCEPIECE: ("add_space_prefix",),
    UNIGRAM: ("add_space_prefix", "remove_extra_whitespaces", "precompiled_charsmap"),
    WORDPIECE: ("normalizer.lowercase", "normalizer.strip_accents"),
}


def check_vocabulary(
    found: Mapping[str, MetaValue], expected: Mapping[str, MetaValue], ctx: Context, *, exact_pre: bool
) -> list[Check]:
    """With `exact_pre`, a pre-tokenizer that may or may not split as the source's is a fault too."""
    held, wanted = (
        {key: plain(value) for key, value in metadata.items() if key.startswith("tokenizer.")}
        for metadata in (found, expected)
    )
    templates = _check_templates(held, wanted)
    tokens = held.get(_TOKENS)
    if not isinstance(tokens, list) or not tokens or not isinstance(tokens[0], str):
        return [Check(name="tokens", summary="", problems=("the file has no list of tokens",)), templates]
    problems = [*_token_problems(held, wanted, ctx), *_splitting_problems(held, wanted, ctx, exact_pre)]
    problems += [
        f"{key} has the type {type_name(found[key])}, not {type_name(expected[key])}"
        for key in wanted
        if key.startswith(PREFIX) and key in found and type_name(found[key]) != type_name(expected[key])
    ]
    merges = f", {len(wanted[PREFIX + 'merges']):,} merges" if PREFIX + "merges" in wanted else ""
    summary = f"{len(wanted[_TOKENS]):,} tokens{merges}"
    return [
        Check(name="tokens", summary=summary, problems=tuple(problems)),
        _check_special_tokens(held, wanted, ctx),
        templates,
    ]


def _token_problems(held: Keys, wanted: Keys, ctx: Context) -> Iterator[str]:
    tokens, kinds = wanted[_TOKENS], wanted[_TYPES]
    for name in ("tokens", "token_type", "scores", "merges"):
        ours, theirs = wanted.get(PREFIX + name), held.get(PREFIX + name)
        if ours is None or ours == theirs:
            continue
        if not isinstance(theirs, list) or len(theirs) != len(ours):
            state = f"has {len(theirs):,} items" if isinstance(theirs, list) else "is missing"
            yield f"{PREFIX}{name} {state}, and the source has {len(ours):,}"
            continue
        places = [place for place, item in enumerate(ours) if item != theirs[place]]
        if name != "merges":
            # The rows that only pad the embedding are never produced, whatever they are called.
            places = [place for place in places if kinds[place] != TokenType.UNUSED]
        if name == "scores":
            places = [place for place in places if kinds[place] == TokenType.NORMAL]
        if name == "token_type":
            harmless = [place for place in places if ours[place] in _ADDED and theirs[place] in _ADDED]
            if harmless:
                ctx.note(
                    f"{_named(harmless, tokens)}: control tokens in the file and plain added ones in the "
                    "source, or the reverse. That decides whether they show in the output."
                )
            places = sorted(set(places) - set(harmless))
        if places:
            first = places[0]
            found = f"{PREFIX}{name}[{first}] is {brief(theirs[first])}, not {brief(ours[first])}"
            yield listed([found, *places[1:]])


def _splitting_problems(held: Keys, wanted: Keys, ctx: Context, exact_pre: bool) -> Iterator[str]:
    kind = wanted[PREFIX + "model"]
    for name in ("model", "add_bos_token", "add_eos_token", *_SETTINGS.get(kind, ())):
        theirs, ours = (keys.get(PREFIX + name, _default(keys, name)) for keys in (held, wanted))
        # WordPiece frames a text whatever these say.
        if theirs != ours and not (kind == WORDPIECE and name.startswith("add_")):
            stated = brief(theirs) if PREFIX + name in held else f"missing, which means {theirs}"
            yield f"{PREFIX}{name} is {stated}, and the source implies {brief(ours)}"
    theirs, ours = (str(keys.get(PREFIX + "pre", "default")) for keys in (held, wanted))
    found, expected = pre_tokenizer_named(theirs), pre_tokenizer_named(ours)
    if theirs == ours or (found and found == expected) or kind != BYTE_LEVEL:
        return
    difference = f"the file's pre-tokenizer is {brief(theirs)}, and the source's is {ours!r}"
    if exact_pre:
        yield difference
    elif theirs == "default" or (found and expected and _far_apart(found, expected, wanted[_TOKENS])):
        yield f"{difference}, so some texts get other ids (if that is meant, pass --pre-tokenizer {theirs})"
    else:
        ctx.note(f"Some texts may get other ids: {difference}.")


def _far_apart(first: PreTokenizer, second: PreTokenizer, tokens: Sequence[str]) -> bool:
    """Isolating digits that are tokens of their own anyway only regroups the spaces before them.

    llama.cpp's converter does that to Granite, so published files have it.
    """
    if first.patterns == second.patterns:
        return False
    if (DIGIT, *first.patterns) != second.patterns and (DIGIT, *second.patterns) != first.patterns:
        return True
    return any(len(token) > 1 and token.isascii() and token.isdigit() for token in tokens)


def _default(keys: Keys, name: str) -> bool | None:
    sentencepiece = keys.get(PREFIX + "model") == SENTENCEPIECE
    adds_bos = sentencepiece or keys.get(PREFIX + "pre") in _ADDING_BOS
    lowers = keys.get(PREFIX + "normalizer.lowercase", True)
    return {
        "add_bos_token": adds_bos,
        "add_eos_token": keys.get(PREFIX + "model") == UNIGRAM,
        "add_space_prefix": sentencepiece,
        "remove_extra_whitespaces": False,
        "normalizer.lowercase": True,
        "normalizer.strip_accents": lowers,
    }.get(name)


def _check_special_tokens(held: Keys, wanted: Keys, ctx: Context) -> Check:
    tokens = wanted[_TOKENS]
    problems = []
    for key in (key for key in {**wanted, **held} if key.endswith("_token_id")):
        theirs, ours = held.get(key), wanted.get(key)
        if theirs is not None and not (type(theirs) is int and 0 <= theirs < len(held[_TOKENS])):
            problems.append(f"{key} is {brief(theirs)}, which is no token's id")
        elif theirs != ours and ours is not None:
            stated = "missing" if theirs is None else _named([theirs], held[_TOKENS])
            difference = f"{key} is {stated}, and the source's is {_named([ours], tokens)}"
            if key in (_BOS, KEYS.EOS_ID) or (key in _WORDPIECE_IDS and wanted[KEYS.MODEL] == WORDPIECE):
                problems.append(difference)
            elif theirs is not None:
                ctx.note(f"{difference}.")
    stops, source_stops = llama_cpp_stop_ids(held), llama_cpp_stop_ids(wanted)
    if lost := sorted(source_stops - stops):
        problems.append(f"llama.cpp will not stop on {_named(lost, tokens)}, as the source does")
    if added := sorted(stops - source_stops):
        problems.append(f"llama.cpp will stop on {_named(added, held[_TOKENS])}, and the source does not")
    shown = sorted(source_stops, key=lambda number: number != wanted.get(KEYS.EOS_ID))
    return Check(name="special tokens", summary=f"stops on {_named(shown, tokens)}", problems=tuple(problems))


def _check_templates(held: Keys, wanted: Keys) -> Check:
    keys = [key for key in {**wanted, **held} if key == _TEMPLATE or key.startswith(_TEMPLATE + ".")]
    problems = []
    for key in keys:
        theirs, ours = held.get(key), wanted.get(key)
        if not isinstance(theirs, str):
            problems.append(f"{key} is missing, and the source has one")
        elif ours is None:
            problems.append(f"{key} is not in the source")
        elif (theirs := theirs.replace("\r\n", "\n")) != (ours := ours.replace("\r\n", "\n")):
            at = first_difference(theirs, ours)
            problems.append(
                f"{key} differs from character {at:,}: {theirs[at : at + 30]!r}, not {ours[at : at + 30]!r}"
            )
    count = sum(key in wanted for key in keys)
    summary = {0: "the source has none", 1: "1 template"}.get(count, f"{count} templates")
    return Check(name="chat template", summary=summary, problems=tuple(problems))


def first_difference(first: Sequence[Any], second: Sequence[Any]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((place for place, (a, b) in pairs if a != b), min(len(first), len(second)))


def _named(numbers: Sequence[int], tokens: Sequence[str], shown: int = 3) -> str:
    return listed([f"{brief(tokens[number], 30)} ({number})" for number in numbers], shown) or "no token"
