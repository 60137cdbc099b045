"""The tensors that together stand for one quantized weight."""

from typing import Any

from ggufsmith.errors import SourceError
from ggufsmith.source.stored import Stored

AGAIN = "quantize or download the checkpoint again"


class Parts:
    """Takes the tensors named `prefix` + suffix out of a checkpoint, so that none is left unexplained."""

    def __init__(self, tensors: dict[str, Stored], prefix: str) -> None:
        self._tensors = tensors
        self.prefix = prefix

    def optional(self, suffix: str) -> Stored | None:
        return self._tensors.pop(self.prefix + suffix, None)

    def take(self, suffix: str, dtypes: tuple[str, ...] = (), shape: tuple[int | None, ...] = ()) -> Stored:
        """None in `shape` stands for any length."""
        tensor = self.optional(suffix)
        if tensor is None:
            raise self.fault(suffix, "is missing")
        if dtypes and tensor.dtype not in dtypes:
            raise self.fault(suffix, f"holds {tensor.dtype}, not {' or '.join(dtypes)}")
        lengths = zip(tensor.shape, shape, strict=False)
        fits = len(tensor.shape) == len(shape) and all(want in (None, have) for have, want in lengths)
        if (shape and not fits) or 0 in tensor.shape:
            wanted = ", ".join("n" if length is None else str(length) for length in shape)
            raise self.fault(suffix, f"has the shape {list(tensor.shape)}, not [{wanted}]")
        return tensor

    def has(self, suffix: str) -> bool:
        return self.prefix + suffix in self._tensors

    def fault(self, suffix: str, cause: str) -> SourceError:
        return SourceError(f"tensor {self.prefix}{suffix} {cause}; {AGAIN}")


def is_count(value: Any) -> bool:
    return type(value) is int and 0 < value < 1 << 40


def blocks_in(length: int, block: int) -> int:
    return -(-length // block)
