"""What a user can choose about calibration. Importing this does not import torch."""

import os
import re
from dataclasses import dataclass

from ggufsmith.errors import UsageError

COVERAGES = ("routed", "all", "auto")
DEFAULT_TOKENS = 16384
DEFAULT_CONTEXT = 512
MIN_TOKENS = 32


@dataclass(frozen=True, kw_only=True)
class CalibrationSettings:
    """`text` is a file of plain text or JSON Lines. Its first `tokens` are run, `context` at a time.

    `tokens=None` takes 16,384, or the whole text when it is shorter.
    """

    text: str | os.PathLike[str]
    tokens: int | None = None
    expert_coverage: str = "auto"
    device: str = "cpu"
    context: int = DEFAULT_CONTEXT

    def __post_init__(self) -> None:
        problems = []
        if self.tokens is not None and self.tokens < MIN_TOKENS:
            problems.append(f"calibration needs at least {MIN_TOKENS} tokens, not {self.tokens}")
        if self.context < 2:
            problems.append(f"the calibration context must be at least 2 tokens, not {self.context}")
        if self.expert_coverage not in COVERAGES:
            problems.append(f"expert coverage {self.expert_coverage!r} is not one of {', '.join(COVERAGES)}")
        if not re.fullmatch(r"cpu|cuda(:\d+)?", self.device):
            problems.append(f"device {self.device!r} is not cpu, cuda or cuda:N")
        if problems:
            raise UsageError(*problems)
