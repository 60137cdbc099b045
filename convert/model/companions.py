"""The files that go with a model: which of them a run writes, and which a checkpoint could give."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from ggufsmith.archs import registry
from ggufsmith.archs.declaration import COMPANIONS, FileKind, NoSuchPart
from ggufsmith.base.options import OptionGroup
from ggufsmith.errors import GgufsmithError
from ggufsmith.model.loading import declared_in
from ggufsmith.source.checkpoint import Checkpoint


@dataclass(frozen=True, kw_only=True)
class KindOptions(OptionGroup):
    """Which of a checkpoint's files are written. With none of these, it is the model alone."""

    mmproj: bool = False
    # llama.cpp's --mtp. The argument `mtp` says whether the model itself keeps those layers.
    draft: bool = False
    companions: bool = False

    def problems(self) -> Iterator[str]:
        if self.mmproj + self.draft + self.companions > 1:
            yield "Give one of --mmproj, --mtp and --companions. The last writes all of a model's files."

    @property
    def file_kind(self) -> FileKind | None:
        """The companion that is written instead of the model."""
        return "projector" if self.mmproj else "draft" if self.draft else None


def companions_in(checkpoint: Checkpoint) -> list[FileKind]:
    """The kinds that the family declares and whose weights are there, even if those are faulty."""
    declared = {known.file_kind for known in registry.declarations_of(checkpoint.config)}
    return [kind for kind in COMPANIONS if kind in declared and _holds(checkpoint, kind)]


def _holds(checkpoint: Checkpoint, kind: FileKind) -> bool:
    with contextlib.suppress(GgufsmithError):
        try:
            declared_in(checkpoint, kind)
        except NoSuchPart:
            return False
    return True


def companion_note(kind: FileKind) -> str:
    companion = COMPANIONS[kind]
    return (
        f"The checkpoint also gives a {kind} file, from its {companion.part}. "
        f"{companion.flag} writes it, and --companions writes it with the model."
    )
