"""What a text is made of. Each record knows `where` it came from, for messages."""

from dataclasses import dataclass
from typing import Any

# A record is held in memory up to here, which is millions of tokens.
LONGEST_RECORD = 1 << 24

Message = dict[str, Any]


@dataclass(frozen=True)
class Plain:
    """A piece of running text. Neighbours with the same `where` are tokenized as one, with no end token."""

    text: str
    where: str


@dataclass(frozen=True)
class Document:
    """A whole text, which the end-of-text token follows."""

    text: str
    where: str


@dataclass(frozen=True)
class Chat:
    """Messages as transformers takes them, each with a `role` and a string as `content`.

    `as_text` stands in for a model with no chat template. Without it, such a model refuses the chat.
    """

    messages: list[Message]
    where: str
    tools: list[Any] | None = None
    as_text: str | None = None


Record = Plain | Document | Chat
