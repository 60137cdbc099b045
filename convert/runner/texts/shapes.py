"""What the fields of a data set's row mean: a document, a chat, or a prompt with its answer."""

import ast
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ggufsmith.base.context import Context
from ggufsmith.base.wording import listed
from ggufsmith.errors import SourceError
from ggufsmith.runner.texts.records import Chat, Document, Message, Record

_CHATS = ("messages", "conversations", "conversation", "chat", "dialog", "dialogue", "turns", "chosen")
_SYSTEMS = ("system", "system_prompt")
_PROMPTS = ("instruction", "context", "prompt", "question", "problem", "query", "input", "inputs", "user")
_ANSWERS = (
    "output",
    "response",
    "completion",
    "solution",
    "answer",
    "chosen",
    "target",
    "targets",
    "assistant",
)
_DOCUMENTS = ("text", "content", "document", "body", "article", "sentence", "code")
KNOWN_FIELDS = frozenset((*_CHATS, *_SYSTEMS, *_PROMPTS, *_ANSWERS, *_DOCUMENTS))
_LABELS = re.compile(r"(.*_)?(id|uuid|url|hash|date|timestamp|lang|language|split|role|type)")
_LETTER = re.compile(r"[^\W\d]")

_SPEAKERS = ("role", "from", "speaker")
_SPEECH = ("content", "value", "parts", "text")
_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "ai", "bing", "bard"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
}
REASONING = ("reasoning_content", "reasoning", "thinking")
_FORMS = (
    '{"text": ...}, {"messages": [{"role": ..., "content": ...}]}, {"instruction": ..., "output": ...} '
    'or {"prompt": ..., "completion": ...}'
)


def is_turn(value: Any) -> bool:
    return (
        isinstance(value, Mapping)
        and any(key in value for key in _SPEAKERS)
        and (any(key in value for key in (*_SPEECH, "tool_calls")))
    )


def field_name(key: object) -> str:
    return re.sub(r"[\s-]+", "_", str(key).strip().lower())


def strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from strings_in(item)


class Shapes:
    """Reads the rows of the source `name`, and notes once each field whose words are not used."""

    def __init__(self, name: str, ctx: Context) -> None:
        self.name, self.ctx = name, ctx

    def records(self, row: Any, where: str) -> Iterator[Record]:
        if isinstance(row, Record):
            yield row
        elif isinstance(row, str):
            yield Document(row, where)
        elif isinstance(row, Mapping):
            yield from self._of_fields(row, where)
        elif isinstance(row, list | tuple) and any(map(is_turn, row)):
            yield Chat(self._messages(row, where), where)
        elif isinstance(row, list | tuple):
            for number, item in enumerate(row, 1):
                yield from self.records(item, f"{where}, item {number}")
        elif row is not None:
            raise SourceError(f"{where} is {row!r:.40}, and must be a string, {_FORMS}")

    def _of_fields(self, row: Mapping[Any, Any], where: str) -> Iterator[Record]:
        fields = {field_name(key): value for key, value in row.items() if _is_given(value)}
        if len(fields) < sum(map(_is_given, row.values())):
            raise SourceError(f"{where} has two fields whose names differ only in spelling; rename one")
        record = self._known(fields, where)
        if record:
            self._note_unused(fields, record.text if isinstance(record, Document) else "")
            yield record
            return
        worded = [key for key in fields if not _is_label(key, fields[key]) and any(strings_in(fields[key]))]
        if len(worded) > 1:
            worded = [key for key in worded if any(map(_is_prose, strings_in(fields[key])))] or worded
        # Only a row whose text is empty has none of its usual fields.
        is_blank = any(field_name(key) in KNOWN_FIELDS and not _is_given(row[key]) for key in row)
        if len(worded) == 1 and not is_blank:
            # One column of any name, or a wrapper such as {"data": [...]}.
            value = fields.pop(worded[0])
            self._note_unused(fields)
            yield from self.records(value, where)
        elif is_blank or not fields:
            self._note_unused(fields)
        else:
            raise SourceError(
                f"{where} has the fields {listed(list(fields), 8)}, and which of them is the text is not "
                f"clear. Rename them: a record must be {_FORMS}"
            )

    def _known(self, fields: dict[str, Any], where: str) -> Document | Chat | None:
        """Takes the fields that it uses out of `fields`."""
        if isinstance(fields.get("text"), str):
            return Document(fields.pop("text"), where)
        for key in _CHATS:
            turns = _decoded(fields.get(key))
            if isinstance(turns, list | tuple) and (key != "chosen" or "prompt" not in fields):
                del fields[key]
                return self._chat(self._messages(turns, where), fields, where)
        if any(_is_speech(fields.get(key)) for key in (*_PROMPTS, *_ANSWERS)):
            has_document = any(isinstance(fields.get(key), str) for key in _DOCUMENTS)
            if not has_document or any(key in fields for key in _ANSWERS):
                return self._exchange(fields, where)
        for key in _DOCUMENTS:
            if isinstance(fields.get(key), str):
                return Document(fields.pop(key), where)
        return None

    def _exchange(self, fields: dict[str, Any], where: str) -> Chat:
        """Alpaca's and TRL's rows. A prompt or a completion may itself be a list of messages."""
        messages: list[Message] = []
        history = _decoded(fields.get("history"))
        if isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            fields.pop("history")
            messages += self._messages([turn for pair in history for turn in pair], where)
        glue = "" if {"prompt", "completion"} == fields.keys() & KNOWN_FIELDS else "\n\n"
        answer = [key for key in _ANSWERS if _is_speech(fields.get(key))][:1]
        for role, keys in (("user", _PROMPTS), ("assistant", answer)):
            values = [fields.pop(key) for key in keys if _is_speech(fields.get(key))]
            if texts := [str(value) for value in values if not isinstance(value, list)]:
                messages.append({"role": role, "content": "\n\n".join(texts)})
            for turns in (value for value in values if isinstance(value, list)):
                # A preferred answer often repeats its prompt.
                more = self._messages(turns, where)
                messages = more if more[: len(messages)] == messages else messages + more
        chat = self._chat(messages, fields, where)
        texts = [message["content"] for message in chat.messages]
        if not glue and len(texts) == 2 and not (texts[0][-1:].isspace() or texts[1][:1].isspace()):
            glue = "\n"
        is_simple = not chat.tools and all(len(message) == 2 for message in chat.messages)
        return Chat(chat.messages, where, chat.tools, glue.join(texts) if is_simple else None)

    def _chat(self, messages: list[Message], fields: dict[str, Any], where: str) -> Chat:
        for key in _SYSTEMS:
            if isinstance(fields.get(key), str) and messages[0]["role"] != "system":
                messages.insert(0, {"role": "system", "content": fields.pop(key)})
        tools = _decoded(fields.pop("tools", None) or fields.pop("functions", None))
        if not isinstance(tools, list | None):
            raise SourceError(f'{where} must have a list as its "tools"')
        fields_in_chat = [key for key in fields if any(fields[key] == each["content"] for each in messages)]
        for key in fields_in_chat:
            del fields[key]
        return Chat(messages, where, tools or None)

    def _messages(self, turns: Iterable[Any], where: str) -> list[Message]:
        turns = list(turns)
        if all(isinstance(turn, str) for turn in turns):
            turns = [{"role": ("user", "assistant")[i % 2], "content": turn} for i, turn in enumerate(turns)]
        if not turns:
            raise SourceError(f"{where} is a chat with no messages; remove it")
        return [self._message(turn, where) for turn in turns]

    def _message(self, turn: Any, where: str) -> Message:
        fields = {k: v for k, v in turn.items() if _is_given(v)} if isinstance(turn, Mapping) else {}
        speaker = next((fields.pop(key) for key in _SPEAKERS if key in fields), None)
        if not isinstance(speaker, str):
            raise SourceError(f'{where} has a message with no "role"')
        role = _ROLES.get(field_name(speaker), field_name(speaker))
        content = self._flattened(next((fields.pop(key) for key in _SPEECH if key in fields), ""))
        calls = _decoded(fields.pop("tool_calls", None) or fields.pop("function_call", None))
        if role in ("function_call", "tool_call"):
            role = "assistant"
            if not calls and isinstance(_decoded(content), dict | list):
                content, calls = "", _decoded(content)
        message: Message = {"role": role, "content": content}
        if calls:
            message["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list) else [calls])]
        message |= {key: fields.pop(key) for key in (*REASONING, "name", "tool_call_id") if key in fields}
        self._note_unused(fields)
        return message

    def _flattened(self, content: Any) -> str:
        """Most templates print a list of parts as Python would, or skip it."""
        if isinstance(content, list | tuple):
            return "\n".join(filter(None, map(self._flattened, content)))
        if isinstance(content, Mapping):
            if isinstance(content.get("text"), str):
                return str(content["text"])
            if re.search("image|audio|video|file", str(content.get("type"))):
                self.ctx.note(
                    f"{self.name}: parts of the type {content['type']} are not text, and are left out"
                )
                return ""
        return content if isinstance(content, str) else json.dumps(content, ensure_ascii=False, default=str)

    def _note_unused(self, fields: Mapping[str, Any], used: str = "") -> None:
        for key, value in fields.items():
            if not _is_label(key, value) and any(
                _LETTER.search(text) and text.strip() not in used for text in strings_in(value)
            ):
                self.ctx.note(f'{self.name}: the words in the field "{key}" are not used')


def _is_given(value: Any) -> bool:
    """Tables fill the fields that a row lacks with null, NaN or nothing."""
    if isinstance(value, str | list | tuple | dict):
        return bool(value)
    return value is not None and not (isinstance(value, float) and value != value)


def _is_label(key: object, value: Any) -> bool:
    """An id, a date or the like, which nobody misses."""
    is_short = all(len(text.split(maxsplit=3)) <= 3 for text in strings_in(value))
    return is_short and bool(_LABELS.fullmatch(str(key)))


def _is_speech(value: Any) -> bool:
    return isinstance(value, str | int | float) or (isinstance(value, list) and all(map(is_turn, value)))


def _is_prose(text: str) -> bool:
    return len(text.split(maxsplit=1)) > 1 or not text.isascii()


def _decoded(value: Any) -> Any:
    """Tables keep lists in strings: as JSON, or from pandas as Python."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            try:
                return parse(value)
            except (ValueError, SyntaxError, TypeError):
                continue
    return value


def _call(call: Any) -> Any:
    """Templates want the arguments as an object, where OpenAI's logs have a string."""
    if not isinstance(call, Mapping):
        return call
    outer, function = (call, call["function"]) if isinstance(call.get("function"), Mapping) else ({}, call)
    arguments = _decoded(function.get("arguments") or {})
    return {"type": "function", **outer, "function": {**function, "arguments": arguments}}
