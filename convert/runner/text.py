"""A text file as chunks of token ids: plain text, or JSON Lines of texts or of chats."""

import json
import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggufsmith.base import extras
from ggufsmith.base.context import Context
from ggufsmith.base.text import text_stream
from ggufsmith.errors import SourceError, UnsupportedError, UsageError, reported_as
from ggufsmith.model.loading import Model
from ggufsmith.runner.options import DEFAULT_TOKENS, MIN_TOKENS
from ggufsmith.source.files import Files, MemoryFiles
from ggufsmith.vocab.export import tokenizer_files

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TOKENIZER_FILES = ("tokenizer", "special_tokens", "added_tokens", "chat_template")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_CHARACTERS_A_TOKEN = 6
# Tokens at the end of a cut text may differ from those of the whole text.
_CUT_MARGIN = 64


def require_runnable(model: Model, text: str | os.PathLike[str]) -> None:
    """The faults that show before torch is imported, which takes seconds."""
    if model.checkpoint is None:
        raise UsageError("running a text through a model needs its checkpoint; a GGUF is not enough")
    _check_readable(Path(text))
    for package in ("torch", "transformers", "threadpoolctl"):
        extras.require(package, "calibration")


def tokenizer_files_of(model: Model) -> Files:
    """A vocabulary in another form, such as tiktoken's, may need the checkpoint's code, so it is rebuilt."""
    assert model.checkpoint is not None
    files = model.checkpoint.files
    return (
        files
        if "tokenizer.json" in files.names()
        else MemoryFiles(tokenizer_files(model.metadata, Context()))
    )


def load_tokens(
    path: str | os.PathLike[str], files: Files, *, tokens: int | None, context: int, ctx: Context
) -> NDArray[np.int64]:
    """[chunks, context], cut as llama-imatrix cuts: end to end, each starting with BOS if the model has one.

    `tokens=None` takes the default number, or fewer from a shorter text. Fewer tokens than `context`
    give one short chunk.
    """
    path = Path(path)
    wanted = tokens or DEFAULT_TOKENS
    _check_readable(path)
    tokenizer = load_tokenizer(files)
    ids = (
        _record_ids(path, tokenizer, wanted) if _holds_records(path) else _plain_ids(path, tokenizer, wanted)
    )
    starts_with_bos = tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]
    if starts_with_bos and ids[:1] != [tokenizer.bos_token_id]:
        ids.insert(0, tokenizer.bos_token_id)
    if len(ids) < (tokens or MIN_TOKENS):
        fix = "give a longer text" + (" or ask for fewer tokens" if len(ids) >= MIN_TOKENS else "")
        raise SourceError(f"{path} has {len(ids):,} tokens, and {tokens or MIN_TOKENS:,} are needed; {fix}")

    count = min(wanted, len(ids))
    context = min(context, count)
    chunks = np.array(ids[: count - count % context], np.int64).reshape(-1, context)
    if count < wanted:
        ctx.note(f"{path.name} gives only {chunks.size:,} tokens; {wanted:,} or more would do better")
    elif chunks.size < wanted:
        ctx.note(f"{wanted:,} tokens were rounded down to {len(chunks)} chunks of {context}")
    if starts_with_bos:
        chunks[:, 0] = tokenizer.bos_token_id
    return chunks


@contextmanager
def quietly() -> Iterator[None]:
    """The library prints nothing, so transformers must not on its behalf."""
    logger = logging.getLogger("transformers")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)


def load_tokenizer(files: Files) -> Any:
    """The tokenizer in `tokenizer.json`. A checkpoint's own code is never run."""
    transformers = extras.require("transformers", "running a text through the model")
    names = [name for name in files.names() if any(word in name for word in _TOKENIZER_FILES)]
    with tempfile.TemporaryDirectory() as folder, quietly():
        for name in filter(lambda name: name.endswith((".json", ".jinja")), names):
            target = Path(folder, name)
            target.parent.mkdir(exist_ok=True)
            target.write_text(files.text(name) or "", encoding="utf-8")
        # A named class would rebuild the pre-tokenizer its own way, where llama.cpp follows tokenizer.json.
        with reported_as(UnsupportedError, Exception, about="transformers cannot load the tokenizer"):
            tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder, trust_remote_code=False)
    # The text is cut into chunks later, so its length deserves no warning.
    tokenizer.model_max_length = 1 << 60
    return tokenizer


def _check_readable(path: Path) -> None:
    if not any(line.strip() for line in _lines(path)):
        raise SourceError(f"{path} is empty; give a text of a few thousand words")


def _lines(path: Path) -> Iterator[str]:
    about = f"cannot read the text {path}"
    with reported_as(SourceError, OSError, about=about), path.open("rb") as file, text_stream(file) as lines:
        try:
            for line in lines:
                if "\0" in line:
                    raise UnicodeError("it holds a zero byte")
                yield line
        except UnicodeError as error:
            raise SourceError(f"{path} is not Unicode text ({error}); save it as UTF-8") from error


def _holds_records(path: Path) -> bool:
    if path.suffix.lower() in _JSON_SUFFIXES:
        return True
    try:
        first = json.loads(next(line for line in _lines(path) if line.strip()))
    except (ValueError, RecursionError):
        return False
    return isinstance(first, dict) and bool(first.keys() & {"text", "messages", "conversations"})


def _plain_ids(path: Path, tokenizer: Any, wanted: int) -> list[int]:
    """Reads no more of the file than it needs."""
    characters = (wanted + _CUT_MARGIN) * _CHARACTERS_A_TOKEN
    text, lines = "", _lines(path)
    while True:
        for line in lines:
            text += line
            if len(text) > characters:
                break
        ids: list[int] = tokenizer(text[:characters], add_special_tokens=False)["input_ids"]
        if len(text) <= characters or len(ids) >= wanted + _CUT_MARGIN:
            return ids
        characters *= 2


def _record_ids(path: Path, tokenizer: Any, wanted: int) -> list[int]:
    ids: list[int] = []
    for number, line in enumerate(_lines(path), 1):
        if len(ids) >= wanted:
            break
        if not line.strip():
            continue
        where = f"{path}, line {number}"
        with reported_as(SourceError, ValueError, RecursionError, about=f"{where} is not a JSON value"):
            record = json.loads(line)
        plain = record.get("text") if isinstance(record, dict) else record
        is_chat = not isinstance(plain, str)
        text = plain if isinstance(plain, str) else _rendered_chat(record, tokenizer, where)
        with reported_as(SourceError, UnicodeError, about=f"{where} is not Unicode text"):
            text.encode()
        # A template writes its own special tokens.
        ids += tokenizer(text, add_special_tokens=not is_chat)["input_ids"]
        if not is_chat and text and tokenizer.eos_token_id not in (None, *ids[-1:]):
            ids.append(tokenizer.eos_token_id)
    return ids


def _rendered_chat(record: Any, tokenizer: Any, where: str) -> str:
    fields = record if isinstance(record, dict) else {"messages": record}
    turns = fields.get("messages") or fields.get("conversations")
    if not (isinstance(turns, list) and turns and all(isinstance(turn, dict) for turn in turns)):
        raise SourceError(
            f'{where} must be {{"text": "..."}} or {{"messages": [{{"role": ..., "content": ...}}]}}'
        )
    if not tokenizer.chat_template:
        raise SourceError(f"{where} is a chat, and this model has no chat template; give plain text")
    messages = [
        {"role": _SHAREGPT_ROLES.get(str(turn["from"]), turn["from"]), "content": turn.get("value")}
        if "from" in turn
        else turn
        for turn in turns
    ]
    if not all("role" in message for message in messages):
        raise SourceError(f'{where} has a message with no "role"')
    # A template is a program, and may raise anything.
    with reported_as(SourceError, Exception, about=f"{where} does not suit the model's chat template"):
        return str(tokenizer.apply_chat_template(messages, tools=fields.get("tools"), tokenize=False))
