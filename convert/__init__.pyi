from .api import convert, plan
from .arrays import dequantize, quantize
from .calibration.coverage import ExpertCoverage
from .calibration.importance import Calibration, calibrate
from .check.evaluate import evaluate
from .check.evaluate_results import Evaluation, Measurement, Score
from .check.inspection import GroupSummary, Inspection, TensorSummary, inspect
from .check.restoring import RestoreResult, restore
from .check.results import Check, TensorCheck, Verification
from .check.verification import verify
from .editing import EditResult, MetadataChange, edit
from .engine import Engine, ExpertWeights, load_engine
from .errors import (
    GgufsmithError,
    NetworkError,
    OutputError,
    SourceError,
    UnsupportedError,
    UsageError,
    WeightError,
)
from .plans import Plan, PlannedFile, PlannedTensor, Result
from .progress import Progress
from .requantizing import quantize_file
from .sharding import Rank
from .sizing.estimating import estimate
from .sizing.results import Estimate, RankMatrix, Sharding, SizeEstimate

__version__: str
__all__ = [
    "Calibration",
    "Check",
    "EditResult",
    "Engine",
    "Estimate",
    "Evaluation",
    "ExpertCoverage",
    "ExpertWeights",
    "GgufsmithError",
    "GroupSummary",
    "Inspection",
    "Measurement",
    "MetadataChange",
    "NetworkError",
    "OutputError",
    "Plan",
    "PlannedFile",
    "PlannedTensor",
    "Progress",
    "Rank",
    "RankMatrix",
    "RestoreResult",
    "Result",
    "Score",
    "Sharding",
    "SizeEstimate",
    "SourceError",
    "TensorCheck",
    "TensorSummary",
    "UnsupportedError",
    "UsageError",
    "Verification",
    "WeightError",
    "calibrate",
    "convert",
    "dequantize",
    "edit",
    "estimate",
    "evaluate",
    "inspect",
    "load_engine",
    "plan",
    "quantize",
    "quantize_file",
    "restore",
    "verify",
]
