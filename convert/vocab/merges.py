"""Merge lists: checking them, deriving them from ranks, and finding the tokens that they never make."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import pairwise, repeat
from typing import Any

from ggufsmith.errors import SourceError
from ggufsmith.vocab.vocabulary import Vocabulary, quoted


def checked_pairs(merges: object, ids: Mapping[str, int], origin: str) -> Iterator[tuple[str, str]]:
    """The pairs of a merge list in either of its spellings, "a b" or ["a", "b"]."""
    if not isinstance(merges, list):
        raise SourceError(f"{origin} has no list of merges. Download or save the tokenizer again.")
    for merge in merges:
        try:
            left, right = merge.split(" ") if type(merge) is str else merge
            known = left in ids and right in ids and left + right in ids
        except (TypeError, ValueError):
            known = False
        if not known:
            raise SourceError(
                f"{origin}: the merge {quoted([merge])} does not join two tokens of the vocabulary into a "
                "third. The merges and the vocabulary must come from the same tokenizer: save it again."
            )
        yield left, right


def joined_merges(merges: Any, ids: Mapping[str, int], origin: str) -> list[str]:
    """A byte-level merge list in GGUF's spelling, "a b". A sound one is checked with no loop in Python."""
    with suppress(TypeError):
        joined = merges if set(map(type, merges)) == {str} else list(map(" ".join, merges))
        results = map(str.replace, joined, repeat(" "), repeat(""))
        has_pairs = isinstance(merges, list) and set(map(str.count, joined, repeat(" "))) == {1}
        if has_pairs and all(map(ids.__contains__, results)):
            return list(joined)
    # A byte-level text holds no plain space, so a merge with one can never apply.
    pairs = checked_pairs(merges, ids, origin)
    return [f"{left} {right}" for left, right in pairs if " " not in left + right]


def pairs_from_ranks(ranked: Iterable[str], ids: Mapping[str, int]) -> Iterator[tuple[str, str]]:
    """Merges that join any two neighbours which spell a token, the earliest in `ranked` first."""
    for token in ranked:
        for cut in range(1, len(token)):
            if token[:cut] in ids and token[cut:] in ids:
                yield token[:cut], token[cut:]


def unreachable_tokens(vocabulary: Vocabulary) -> list[str]:
    """The ordinary tokens whose own text merges into something else."""
    never = len(vocabulary.merges)
    rank_of = dict(zip(reversed(vocabulary.merges), range(never - 1, -1, -1), strict=True)).get
    added = {token.text for token in vocabulary.added}
    unreachable = []
    for token in vocabulary.ids:
        parts = list(token)
        ranks = [rank_of(f"{left} {right}", never) for left, right in pairwise(parts)]
        while ranks and (best := min(ranks)) < never:
            at = ranks.index(best)
            parts[at] += parts.pop(at + 1)
            del ranks[at]
            if at:
                ranks[at - 1] = rank_of(f"{parts[at - 1]} {parts[at]}", never)
            if at < len(ranks):
                ranks[at] = rank_of(f"{parts[at]} {parts[at + 1]}", never)
        if ranks and token not in added:
            unreachable.append(token)
    return unreachable
