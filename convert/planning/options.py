"""What a caller can ask of the planner. The library's page describes each field."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ggufsmith.base.options import OptionGroup, PathLike, flag
from ggufsmith.errors import SourceError


@dataclass(frozen=True, kw_only=True)
class TypeOptions(OptionGroup):
    """Which tensor gets which type."""

    pure: bool = False
    # "PATTERN=TYPE" strings, (pattern, type) pairs or a mapping. The first that matches wins.
    tensor_types: Mapping[str, str] | Sequence[str | tuple[str, str]] = ()
    output_tensor_type: str | None = None
    token_embedding_type: str | None = None
    # For rows that do not divide into their type's blocks, if it is nearer in size than the usual fallback.
    fallback_type: str | None = None
    # A recipe file, or a GGUF whose types to copy.
    recipe: PathLike | None = None
    imatrix: PathLike | None = None

    def named_files(self) -> list[PathLike]:
        named = {name: path for name in ("recipe", "imatrix") if (path := getattr(self, name)) is not None}
        if missing := [name for name, path in named.items() if not os.path.exists(path)]:
            raise SourceError(*(f"{flag(name)}: there is no file {named[name]}." for name in missing))
        return list(named.values())


@dataclass(frozen=True, kw_only=True)
class TargetOptions(OptionGroup):
    """A limit on the output's size, headers included."""

    target_size: int | str | None = None
    target_bpw: float | None = None

    def problems(self) -> Iterator[str]:
        self.size_of("target_size")
        if self.target_size is not None and self.target_bpw is not None:
            yield "Give --target-size or --target-bpw, not both."
        if self.target_bpw is not None and not 0 < self.target_bpw <= 32:
            yield f"--target-bpw must lie between 0 and 32, not {self.target_bpw}."

    def target_bytes(self, parameters: int) -> int | None:
        return (
            self.size_of("target_size") if self.target_bpw is None else int(self.target_bpw * parameters / 8)
        )


@dataclass(frozen=True, kw_only=True)
class SplitOptions(OptionGroup):
    split_max_tensors: int = 0
    split_max_size: int | str = 0

    def problems(self) -> Iterator[str]:
        self.size_of("split_max_size")
        return self.at_least(split_max_tensors=0)


@dataclass(frozen=True, kw_only=True)
class LayoutOptions(SplitOptions):
    """How an output is divided into files."""

    no_tensor_first_split: bool = False
    bigendian: bool = False
    tp: int = 1
    ep: int = 1

    def problems(self) -> Iterator[str]:
        return self.at_least(tp=1, ep=1)

    @property
    def is_sharded(self) -> bool:
        return self.tp * self.ep > 1
