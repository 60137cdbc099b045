"""What makes one vector or a few scores of a model's last hidden states: pooling, and what follows it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

# The files beside config.json tell these things, and loading enters them in the config under this key.
MODULES_KEY = "ggufsmith_modules"
POOLING_KEY = "pooling_type"
# llama.cpp's values of pooling_type.
POOLINGS = {"mean": 1, "cls": 2, "lasttoken": 3}
RANK = 4


@dataclass(frozen=True)
class Dense:
    """A linear layer after the pooling. Its tensors' names begin with `folder`."""

    folder: str
    inputs: int
    outputs: int
    # Whether it has neither a bias nor an activation.
    is_plain: bool

    @property
    def weight(self) -> str:
        return f"{self.folder}.linear.weight"


@dataclass(frozen=True)
class Modules:
    pooling: str | None = None
    dense: tuple[Dense, ...] = ()
    # The ids of "yes" and "no", for a decoder that ranks by answering with one of them.
    answers: tuple[int, ...] = ()

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "Modules":
        stated = config.get(MODULES_KEY)
        if not isinstance(stated, Mapping):
            return cls()
        dense = tuple(Dense(**each) for each in stated["dense"])
        return cls(stated["pooling"], dense, tuple(stated["answers"]))
