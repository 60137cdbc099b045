"""The chunks of tokens that are scored: of the user's text, or of each kind of the built-in one."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggufsmith.base.context import Context
from ggufsmith.errors import UsageError
from ggufsmith.model.loading import Model
from ggufsmith.runner.text import builtin_ids, leading_bos, load_tokenizer, load_tokens, tokenizer_files_of
from ggufsmith.runner.texts import builtin
from ggufsmith.runner.texts.sources import OpenText, path_of
from ggufsmith.source.files import Files

DEFAULT_TOKENS = 8192
DEFAULT_TOKENS_OF_A_KIND = 2048
SHORTEST_CONTEXT = 8


class Chunks(NamedTuple):
    """`ids` is [chunks, context]. The `kinds` follow one another in it, and have equally many chunks."""

    text: Path
    ids: NDArray[np.int64]
    kinds: tuple[str, ...] = ()


def chunks_of(text: OpenText | None, source: Model, tokens: int | None, context: int, ctx: Context) -> Chunks:
    longest = source.metadata.get(f"{source.architecture}.context_length")
    if isinstance(longest, int) and longest < context:
        ctx.note(f"The model's context is only {longest} tokens, so the chunks are that long.")
        context = longest
    files = tokenizer_files_of(source)
    if text is None:
        return _of_each_kind(files, tokens, context, ctx)
    ids = load_tokens(
        text,
        files,
        tokens=tokens,
        context=context,
        ctx=ctx,
        default=max(1, DEFAULT_TOKENS // context) * context,
        if_short="so the errors are wide",
    )
    return Chunks(path_of(text), ids)


def _of_each_kind(files: Files, tokens: int | None, context: int, ctx: Context) -> Chunks:
    kinds, tokenizer = builtin.kinds_of("evaluation"), load_tokenizer(files)
    wanted = tokens // len(kinds) if tokens else max(DEFAULT_TOKENS_OF_A_KIND, context)
    if wanted < SHORTEST_CONTEXT:
        raise UsageError(
            f"{builtin.NAME} has {len(kinds)} kinds; ask for {len(kinds) * SHORTEST_CONTEXT} tokens or more"
        )
    texts = [builtin_ids(records, tokenizer, wanted) for records in kinds.values()]
    share = min(wanted, *map(len, texts))
    if tokens and share < wanted:
        raise UsageError(
            f"{builtin.NAME} gives {len(kinds) * share:,} tokens in equal shares of its kinds, and "
            f"{tokens:,} are needed; ask for fewer tokens, or give a text"
        )
    if share < context:
        ctx.note(
            f"Each of the {len(kinds)} kinds of text gives {share:,} tokens, so the chunks are that long."
        )
        context = share
    count = share // context
    ids = np.array([each[: count * context] for each in texts], np.int64).reshape(-1, context)
    if tokens and tokens - ids.size >= len(kinds):
        ctx.note(f"{tokens:,} tokens were rounded down to {count} x {context} of each kind")
    if (bos := leading_bos(tokenizer)) is not None:
        ids[:, 0] = bos
    return Chunks(Path(builtin.NAME), ids, tuple(kinds))
