"""Our own `ggufsmith.*` keys. Files that hold them must open in every later release."""

ROUNDING = "ggufsmith.rounding"
ERROR_FEEDBACK = "error-feedback"
CALIBRATION_TOKENS = "ggufsmith.calibration.tokens"
EXPERT_COVERAGE = "ggufsmith.calibration.expert_coverage"
# Which rank's share a file holds. The keys of q8align are with its layout, in quant/.
SHARD_PREFIX = "ggufsmith.shard."
# What calibration solved, as solved_record.py lays it out.
SOLVED_PREFIX = "ggufsmith.solved."
