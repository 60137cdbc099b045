"""Hugging Face checkpoints to GGUF in one pass. The names in `__all__` are the whole public interface."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from ggufsmith.api import convert, plan

# Imported on first use, so that a command's help appears at once.
_EXPORTS = {
    "api": ("convert", "plan"),
    "arrays": ("dequantize", "quantize"),
    "check.evaluate": ("evaluate",),
    "check.evaluate_results": ("Evaluation", "Measurement", "Score"),
    "calibration.coverage": ("ExpertCoverage",),
    "calibration.importance": ("Calibration", "calibrate"),
    "check.inspection": ("GroupSummary", "Inspection", "TensorSummary", "inspect"),
    "check.restoring": ("RestoreResult", "restore"),
    "check.results": ("Check", "TensorCheck", "Verification"),
    "check.verification": ("verify",),
    "editing": ("EditResult", "MetadataChange", "edit"),
    "engine": ("Engine", "ExpertWeights", "load_engine"),
    "errors": (
        "GgufsmithError",
        "NetworkError",
        "OutputError",
        "SourceError",
        "UnsupportedError",
        "UsageError",
        "WeightError",
    ),
    "plans": ("Plan", "PlannedFile", "PlannedTensor", "Result"),
    "progress": ("Progress",),
    "requantizing": ("quantize_file",),
    "sizing.estimating": ("estimate",),
    "sizing.results": ("Estimate", "RankMatrix", "Sharding", "SizeEstimate"),
    "sharding": ("Rank",),
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}

__all__ = ["convert", "plan"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ggufsmith' has no attribute {name!r}")
    return getattr(importlib.import_module(f"ggufsmith.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
