"""Which text a model runs on, and where. Importing this does not import torch."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ggufsmith.base.options import OptionGroup, PathLike

DEFAULT_TOKENS = 16384
DEFAULT_CONTEXT = 512
MIN_TOKENS = 32

# A file, a pipe or a folder, or else strings, chats, rows of a data set or paths.
TextSource = PathLike | Iterable[Any]


@dataclass(frozen=True, kw_only=True)
class TextOptions(OptionGroup):
    """`text` is a path, a list of strings or chats, or None for a built-in text.

    Its first `tokens` are run, `context` at a time.
    """

    text: TextSource | None = None
    tokens: int | None = None
    context: int = DEFAULT_CONTEXT
    device: str = "cpu"

    def problems(self) -> Iterator[str]:
        if not re.fullmatch(r"cpu|cuda(:\d+)?", self.device):
            yield f"device {self.device!r} is not cpu, cuda or cuda:N"
