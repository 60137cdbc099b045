"""Everything that a caller can ask of a conversion."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from ggufsmith.base.progress import ProgressCallback
from ggufsmith.base.sizes import parse_size
from ggufsmith.errors import UsageError

PathLike = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class Options:
    """How a model becomes files. `docs/library.md` describes each field."""

    pure: bool = False
    tensor_types: Mapping[str, str] | Sequence[str | tuple[str, str]] = ()
    output_tensor_type: str | None = None
    token_embedding_type: str | None = None
    recipe: PathLike | None = None
    imatrix: PathLike | None = None

    calibration: PathLike | None = None
    calibration_tokens: int | None = None
    expert_coverage: str = "auto"
    device: str = "cpu"
    target_size: int | str | None = None
    target_bpw: float | None = None

    split_max_tensors: int = 0
    split_max_size: int | str = 0
    no_tensor_first_split: bool = False
    bigendian: bool = False
    tp: int = 1
    ep: int = 1

    verify: bool = False
    threads: int | None = None
    max_memory: int | str | None = None
    ray: str | None = None
    progress: ProgressCallback | None = None
    on_note: Callable[[str], None] | None = None

    def __post_init__(self) -> None:
        problems = [
            f"{_flag(name)} must be a whole number of at least {least}, not {value!r}."
            for name, least in (("threads", 1), ("tp", 1), ("ep", 1), ("split_max_tensors", 0))
            if (value := getattr(self, name)) is not None and not (isinstance(value, int) and value >= least)
        ]
        if self.target_size is not None and self.target_bpw is not None:
            problems.append("Give --target-size or --target-bpw, not both.")
        if self.target_bpw is not None and not 0 < self.target_bpw <= 32:
            problems.append(f"--target-bpw must lie between 0 and 32, not {self.target_bpw}.")
        if self.has_target and self.is_sharded:
            problems.append(
                "A size target is for a whole model. Save its recipe, then pass that with --tp or --ep."
            )
        if self.calibration is not None and self.imatrix is not None:
            problems.append("--calibration gathers its own statistics. Leave out --imatrix.")
        if self.calibration is None:
            problems += [
                f"{_flag(name)} needs --calibration TEXT."
                for name in ("calibration_tokens", "expert_coverage", "device")
                if getattr(self, name) != getattr(Options, name)
            ]
        if problems:
            raise UsageError(*problems)
        for name in ("target_size", "split_max_size", "max_memory"):
            self.size_of(name)

    @property
    def has_target(self) -> bool:
        return self.target_size is not None or self.target_bpw is not None

    @property
    def is_sharded(self) -> bool:
        return self.tp * self.ep > 1

    def size_of(self, name: str) -> int | None:
        """A size option in bytes."""
        value = getattr(self, name)
        return None if value is None else parse_size(value, _flag(name))


@dataclass(frozen=True)
class Request(Options):
    """The arguments of `convert` and `plan`: the options, and how the source is read."""

    source: Any
    dest: PathLike | None = None
    outtype: str | Sequence[str] = "auto"
    _: KW_ONLY
    config: Any = None
    tokenizer: Any = None
    lora: PathLike | None = None
    revision: str | None = None
    remote: bool = False
    pre_tokenizer: str | None = None
    model_name: str | None = None
    metadata: PathLike | None = None
    vocab_only: bool = False
    mtp: bool = True
    fuse_gate_up_exps: bool = False


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
