"""The tensors that together stand for one quantized weight."""

from collections.abc import Iterable
from typing import Any, TypeGuard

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
        if 0 in tensor.shape:
            raise self.fault(suffix, "is empty")
        lengths = zip(tensor.shape, shape, strict=False)
        fits = len(tensor.shape) == len(shape) and all(want in (None, have) for have, want in lengths)
        if shape and not fits:
            wanted = ", ".join("n" if length is None else str(length) for length in shape)
            raise self.fault(suffix, f"has the shape {list(tensor.shape)}, not [{wanted}]")
        return tensor

    def put(self, suffix: str, decoded: Stored) -> None:
        if self.has(suffix):
            raise self.fault(suffix, "is there both as it is and in a quantized form")
        self._tensors[self.prefix + suffix] = decoded

    def has(self, suffix: str) -> bool:
        return self.prefix + suffix in self._tensors

    def fault(self, suffix: str, cause: str) -> SourceError:
        return SourceError(f"tensor {self.prefix}{suffix} {cause}; {AGAIN}")


def weights_with(tensors: dict[str, Stored], suffixes: str | Iterable[str]) -> list[Parts]:
    """The parts of each weight that has a tensor whose name ends in one of `suffixes`."""
    suffixes = (suffixes,) if isinstance(suffixes, str) else tuple(suffixes)
    names = [name for name in tensors if name.endswith(suffixes)]
    prefixes = (name.removesuffix(next(filter(name.endswith, suffixes))) for name in names)
    return [Parts(tensors, prefix) for prefix in dict.fromkeys(prefixes)]


def is_count(value: Any) -> TypeGuard[int]:
    return type(value) is int and 0 < value < 1 << 40


def blocks_in(length: int, block: int) -> int:
    return -(-length // block)


def is_block(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and all(map(is_count, value))


def objects_in(value: Any) -> list[dict[str, Any]]:
    """The objects in a config's list or mapping, whatever else is there."""
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [item for item in items if isinstance(item, dict)]
