"""What a user can choose about calibration. Importing this does not import torch."""

from collections.abc import Iterator
from dataclasses import dataclass

from ggufsmith.base.options import OptionGroup, PathLike, flag
from ggufsmith.runner.options import MIN_TOKENS, TextOptions, TextSource

COVERAGES = ("routed", "all", "auto")


@dataclass(frozen=True, kw_only=True)
class ImportanceSettings(TextOptions):
    """`tokens=None` takes the default number, or the whole text when it is shorter."""

    expert_coverage: str = "auto"

    def problems(self) -> Iterator[str]:
        if self.tokens is not None and self.tokens < MIN_TOKENS:
            yield f"calibration needs at least {MIN_TOKENS} tokens, not {self.tokens}"
        yield from self.at_least(context=2)
        if self.expert_coverage not in COVERAGES:
            yield f"expert coverage {self.expert_coverage!r} is not one of {', '.join(COVERAGES)}"


@dataclass(frozen=True, kw_only=True)
class CalibrationSettings(ImportanceSettings):
    # Mix the built-in text into `text`.
    with_builtin: bool = False


@dataclass(frozen=True, kw_only=True)
class CalibrationOptions(OptionGroup):
    """The same settings, under the names that they have in a conversion."""

    calibrate: bool = False
    calibration: TextSource | None = None
    calibration_tokens: int | None = None
    expert_coverage: str = "auto"
    device: str = "cpu"
    save_imatrix: PathLike | None = None

    def problems(self) -> Iterator[str]:
        if self.calibration_settings() is None:
            for name in ("calibration_tokens", "expert_coverage", "device", "save_imatrix"):
                if getattr(self, name) != getattr(CalibrationOptions, name):
                    yield f"{flag(name)} needs --calibration TEXT or --calibrate."

    @property
    def calibrating(self) -> bool:
        return self.calibrate or self.calibration is not None

    def calibration_settings(self) -> CalibrationSettings | None:
        if not self.calibrating:
            return None
        return CalibrationSettings(
            text=self.calibration,
            with_builtin=self.calibrate,
            tokens=self.calibration_tokens,
            expert_coverage=self.expert_coverage,
            device=self.device,
        )
