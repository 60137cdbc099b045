"""What a GGUF file says about its model, for the way back to a config."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

TensorReader = Callable[[str], NDArray[Any]]


def plain(value: Any) -> Any:
    """A metadata value as JSON would hold it; a float32 becomes the shortest decimal that names it."""
    if isinstance(value, np.ndarray):
        return [plain(item) for item in value]
    if isinstance(value, float | np.floating):
        with np.errstate(over="ignore"):
            return float(str(np.float32(value)))
    return value.item() if isinstance(value, np.generic) else value


@dataclass(frozen=True)
class FileFacts:
    architecture: str
    metadata: Mapping[str, Any]
    shapes: Mapping[str, tuple[int, ...]]
    read: TensorReader | None = None
    lost: list[str] = field(default_factory=list)

    def key(self, name: str, default: Any = None) -> Any:
        """The value of `<architecture>.<name>`."""
        return plain(self.metadata.get(f"{self.architecture}.{name}", default))

    def has(self, suffix: str) -> bool:
        """Whether any layer has this tensor."""
        return any(name.endswith(f".{suffix}") for name in self.shapes)
