"""One record for each tensor type. With its kernels in csrc, that is all that is known of a type.

The sizes are written out, and tested against gguf's and ggml's, because gguf is slow to import, lags ggml,
and is wrong for q8_1.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ggufsmith.errors import UsageError
from ggufsmith.quant.codebooks import Cells, Codebook, Signs
from ggufsmith.quant.feedback.grids import NEAR, WIDE, Grid, signed, with_offset

# The families of types among which a size target chooses.
NARROW, K_QUANTS, IQ4, CODEBOOKS = "narrow", "k-quants", "iq4", "codebooks"
# Half the spacing of the smallest f16 numbers.
F16_GRAIN = 2.0**-25


class Levels(NamedTuple):
    """How finely a block type rounds, which is what `verify` holds it to."""

    # Between zero and the largest magnitude. For uneven levels, those of an even grid with the same error.
    steps: float
    shared: int  # weights that share one set of levels
    reach: int  # the largest multiple of an f16 scale that a weight can be
    even: bool = False  # whether the levels are evenly spaced around zero, and few


class Plane(NamedTuple):
    """One of the GGUF tensors that together hold a tensor of a type that ggml lacks."""

    suffix: str
    type: str
    columns_per_value: int = 1


@dataclass(frozen=True, eq=False)
class Format:
    name: str
    ggml_id: int | None
    # Weights in one block of a row, and the bytes that they take.
    block: int
    block_bytes: int
    # Who writes it: our packers, the gguf package, or the engine's kernels. None if it is only read.
    encoder: Literal["pack", "gguf", "engine"] | None = None
    uses_importance: bool = False
    # For rows that do not divide into its blocks. If they do not divide into the fallback's either, f16.
    fallback: str | None = "f16"
    levels: Levels | None = None
    # A float type's error, relative and absolute: half a unit in the last place.
    float_error: tuple[float, float] | None = None
    # What error feedback searches. None if it has no solver.
    grid: Grid | Codebook | None = None
    # Mean squared error on Gaussian weights, relative to q4_0's.
    gaussian_error: float = math.inf
    # The families that offer it, and the one that a size target draws on if this is the output type.
    offered_in: tuple[str, ...] = ()
    family: str | None = K_QUANTS
    # A type of our own lies in these planes, with this many rows interleaved into each line of bytes.
    planes: tuple[Plane, ...] = ()
    rows_per_line: int = 1
    # The keys that a file must have if it holds this type.
    metadata: Mapping[str, str | int] = field(default_factory=dict)
    # Whether llama.cpp build 9222 lacks it.
    newer_build: bool = False

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.block_bytes / self.block

    @property
    def ternary(self) -> bool:
        return self.levels is not None and self.levels.steps < 1


# Where types tie in a size target's choice, this order decides.
# fmt: off
_RECORDS = (
    # f32 leaves room for a sum, such as a LoRA merge, that was taken in another order.
    Format("f32", 0, 1, 4, "pack", float_error=(2.0**-20, 0.0)),
    Format("f16", 1, 1, 2, "pack", float_error=(2.0**-11, F16_GRAIN)),
    Format("bf16", 30, 1, 2, "pack", float_error=(2.0**-8, 0.0)),
    Format(
        "q4_0", 2, 32, 18, "pack", uses_importance=True,
        levels=Levels(8, 32, 8, even=True),
        grid=Grid(32, -8, 7, signed(0.018, range(-7, 8), range(3, 9))),
        gaussian_error=1.0, offered_in=(NARROW,), family=NARROW,
    ),
    Format(
        "q4_1", 3, 32, 20, "pack", uses_importance=True,
        levels=Levels(7.5, 32, 16),
        grid=Grid(32, 0, 15, with_offset(0.022, range(-5, 2), WIDE, 0.2)),
        gaussian_error=0.74, offered_in=(NARROW,), family=NARROW,
    ),
    Format(
        "q5_0", 6, 32, 22, "pack", uses_importance=True,
        levels=Levels(16, 32, 16, even=True),
        grid=Grid(32, -16, 15, signed(0.009, range(-5, 10), range(4, 10))),
        gaussian_error=0.25, offered_in=(NARROW,), family=NARROW,
    ),
    Format(
        "q5_1", 7, 32, 24, "pack", uses_importance=True,
        levels=Levels(15.5, 32, 32),
        grid=Grid(32, 0, 31, with_offset(0.011, range(-4, 3), WIDE, 0.2)),
        gaussian_error=0.17, offered_in=(NARROW,), family=NARROW,
    ),
    Format(
        "q2_k", 10, 256, 84, "pack", uses_importance=True, fallback="q4_0",
        levels=Levels(1.8, 16, 4 * 15),
        grid=Grid(16, 0, 3, with_offset(0.08, range(-4, 1), NEAR, 0.15), (0, 15), 0.9),
        gaussian_error=10.7, offered_in=(K_QUANTS, IQ4, CODEBOOKS),
    ),
    Format(
        "q3_k", 11, 256, 110, "pack", uses_importance=True, fallback="q4_0",
        levels=Levels(4, 16, 4 * 32, even=True),
        grid=Grid(16, -4, 3, signed(0.04, range(-5, 5), range(2, 8), refine=False), (-32, 31), 1.04),
        gaussian_error=3.2, offered_in=(K_QUANTS, IQ4, CODEBOOKS),
    ),
    Format(
        "q4_k", 12, 256, 144, "pack", uses_importance=True, fallback="q5_0",
        levels=Levels(7.5, 32, 16 * 63),
        grid=Grid(32, 0, 15, with_offset(0.022, range(-4, 3), WIDE, 0.2), (0, 63), 1.03),
        gaussian_error=0.75, offered_in=(K_QUANTS, IQ4, CODEBOOKS),
    ),
    Format(
        "q5_k", 13, 256, 176, "pack", uses_importance=True, fallback="q5_1",
        levels=Levels(15.5, 32, 32 * 63),
        grid=Grid(32, 0, 31, with_offset(0.011, range(-2, 4), WIDE, 0.2), (0, 63), 1.04),
        gaussian_error=0.18, offered_in=(K_QUANTS, IQ4, CODEBOOKS),
    ),
    Format(
        "q6_k", 14, 256, 210, "pack", uses_importance=True, fallback="q8_0",
        levels=Levels(32, 16, 32 * 128, even=True),
        grid=Grid(16, -32, 31, signed(0.004, range(-1, 15), range(3, 11), refine=False), (-128, 127), 1.08),
        gaussian_error=0.043, offered_in=(K_QUANTS, IQ4, CODEBOOKS),
    ),
    Format(
        "q8_0", 8, 32, 34, "pack",
        levels=Levels(127, 32, 127),
        grid=Grid(32, -127, 127, signed(0.002, range(8), refine=False)),
        gaussian_error=0.0038, offered_in=(NARROW, K_QUANTS, IQ4, CODEBOOKS), family=NARROW,
    ),
    Format(
        "iq4_xs", 23, 256, 136, "pack", uses_importance=True, fallback="iq4_nl",
        levels=Levels(8, 32, 127 * 32),
        grid=Grid(32, -127, 113, signed(0.022, range(-4, 7), range(1, 8), refine=False), (-32, 31), 1.1),
        gaussian_error=0.85, offered_in=(IQ4, CODEBOOKS), family=IQ4,
    ),
    Format(
        "iq4_nl", 20, 32, 18, "pack", uses_importance=True,
        levels=Levels(8, 32, 127),
        grid=Grid(32, -127, 113, signed(0.022, range(-5, 9), range(2, 10))),
        gaussian_error=0.82, offered_in=(IQ4, CODEBOOKS), family=IQ4,
    ),
    Format(
        "q2_0", 42, 64, 18, "pack", uses_importance=True, fallback="q4_0",
        levels=Levels(1.5, 64, 2),
        grid=Grid(64, -1, 2, signed(0.08, range(-6, 2), range(-5, 1))),
        gaussian_error=18.2, newer_build=True,
    ),
    Format("mxfp4", 39, 32, 17, "pack", uses_importance=True, levels=Levels(4.5, 32, 0)),
    Format("tq1_0", 34, 256, 54, "gguf", levels=Levels(0.7, 256, 1), family=None),
    Format("tq2_0", 35, 256, 66, "gguf", levels=Levels(0.7, 256, 1), family=None),
    Format(
        "q8align", None, 32, 40, "engine", fallback=None,
        levels=Levels(127, 32, 0), family=None,
        # A merged block has four scales for two rows of 32.
        planes=(Plane(".q8a_values", "i8"), Plane(".q8a_scales", "f32", 16)), rows_per_line=2,
        metadata={
            "general.alignment": 64,
            "ggufsmith.expert_layout": "q8align",
            "ggufsmith.expert_layout_version": 1,
        },
    ),
    Format(
        "iq1_s", 19, 256, 50, "pack", uses_importance=True, fallback="iq4_nl",
        grid=Codebook(
            32, 7, 1, Signs.GROUP_SHIFT, Cells(3, 32, 8),
            usual_level=1.45, trials=3, trial_ratio=1.25, feedback_trials=3, stretch=1.1,
        ),
        gaussian_error=28.5, offered_in=(CODEBOOKS,), family=CODEBOOKS,
    ),
    Format(
        "iq1_m", 29, 256, 56, "pack", uses_importance=True, fallback="iq4_nl",
        grid=Codebook(
            16, 7, 1, Signs.OCTET_SHIFT, Cells(3, 32, 8),
            usual_level=1.4, trials=3, trial_ratio=1.25, feedback_trials=4, stretch=1.085,
        ),
        gaussian_error=24.3, offered_in=(CODEBOOKS,), family=CODEBOOKS,
    ),
    Format(
        "iq2_xxs", 16, 256, 66, "pack", uses_importance=True, fallback="iq4_nl",
        grid=Codebook(
            32, 15, 1 / 8, Signs.EVEN, Cells(3, 32, 8),
            usual_level=38, trials=3, trial_ratio=1.15, feedback_trials=6, stretch=1.05,
        ),
        gaussian_error=15, offered_in=(CODEBOOKS,), family=CODEBOOKS,
    ),
    Format(
        "iq2_xs", 17, 256, 74, "pack", uses_importance=True, fallback="iq4_nl",
        grid=Codebook(
            16, 15, 1 / 8, Signs.EVEN, Cells(3, 32, 8),
            usual_level=38, trials=5, trial_ratio=1.12, feedback_trials=7, stretch=1.04,
        ),
        gaussian_error=11.3, offered_in=(CODEBOOKS,), family=CODEBOOKS,
    ),
    Format(
        "iq2_s", 22, 256, 82, "pack", uses_importance=True, fallback="iq4_nl",
        grid=Codebook(
            16, 15, 1 / 8, Signs.FREE, Cells(3, 32, 8),
            usual_level=37, trials=3, trial_ratio=1.17, feedback_trials=7, stretch=1.03,
        ),
        gaussian_error=7.88, offered_in=(CODEBOOKS,), family=CODEBOOKS,
    ),
    Format(
        "iq3_xxs", 18, 256, 98, "pack", uses_importance=True, fallback="iq4_nl",
        grid=Codebook(
            32, 15, 1 / 4, Signs.EVEN, Cells(12, 16, 4),
            usual_level=45, trials=9, trial_ratio=1.06, feedback_trials=7, stretch=1.015,
        ),
        gaussian_error=4.26, offered_in=(CODEBOOKS,), family=CODEBOOKS,
    ),
    Format(
        "iq3_s", 21, 256, 110, "pack", uses_importance=True, fallback="iq4_nl",
        grid=Codebook(
            32, 15, 1, Signs.FREE, Cells(12, 16, 4),
            usual_level=11, trials=7, trial_ratio=1.07, feedback_trials=7, stretch=1.01,
        ),
        gaussian_error=2.27, offered_in=(CODEBOOKS,), family=CODEBOOKS,
    ),
    Format("q1_0", 41, 128, 18),
    Format("q8_1", 9, 32, 36),
    Format("q8_k", 15, 256, 292),
    Format("nvfp4", 40, 64, 36),
    Format("f8_e4m3", 43, 1, 1),
    Format("f64", 28, 1, 8),
    Format("i8", 24, 1, 1),
    Format("i16", 25, 1, 2),
    Format("i32", 26, 1, 4),
    Format("i64", 27, 1, 8),
)
# fmt: on

FORMATS: Mapping[str, Format] = {entry.name: entry for entry in _RECORDS}
# The types that a GGUF header can name, with their numbers.
GGML_IDS: Mapping[str, int] = {entry.name: entry.ggml_id for entry in _RECORDS if entry.ggml_id is not None}
FLOAT_TYPES = tuple(entry.name for entry in _RECORDS if entry.float_error)
# Block types that our own kernels write and read.
KERNEL_TYPES = tuple(entry.name for entry in _RECORDS if entry.encoder == "pack" and entry.block > 1)
# The ggml types that can be written.
ENCODABLE = tuple(name for name in GGML_IDS if FORMATS[name].encoder)
GRIDS: Mapping[str, Grid | Codebook] = {entry.name: entry.grid for entry in _RECORDS if entry.grid}
CODEBOOK_TYPES: Mapping[str, Codebook] = {
    name: grid for name, grid in GRIDS.items() if isinstance(grid, Codebook)
}


def by_name(type: str) -> Format:
    if type not in FORMATS:
        raise UsageError(f"{type!r} is not a ggml type; the known ones are {', '.join(GGML_IDS)}")
    return FORMATS[type]


def members(family: str) -> tuple[str, ...]:
    return tuple(entry.name for entry in _RECORDS if family in entry.offered_in)


def family_of(label: str) -> str | None:
    """The family that a size target draws on, for a type's or a recipe's name in lower case."""
    if label in FORMATS:
        return FORMATS[label].family
    if label.startswith(("iq1", "iq2", "iq3")):
        return CODEBOOKS
    return IQ4 if label.startswith(IQ4) else K_QUANTS


def fitting_type(wanted: str, columns: int) -> str:
    """`wanted`, or its fallback if it has one and rows of this length do not divide into its blocks."""
    entry = FORMATS[wanted]
    if entry.fallback is None or columns % entry.block == 0:
        return wanted
    return "f16" if columns % FORMATS[entry.fallback].block else entry.fallback


def row_bytes(type: str, cols: int) -> int:
    entry = by_name(type)
    if cols % entry.block:
        raise UsageError(f"rows of {cols} values do not divide into {type}'s blocks of {entry.block}")
    return cols // entry.block * entry.block_bytes


def row_length(type: str, size: int) -> int:
    """How many values a row of `size` bytes holds."""
    entry = by_name(type)
    if size % entry.block_bytes:
        raise UsageError(f"rows of {size} bytes do not divide into {type}'s blocks of {entry.block_bytes}")
    return size // entry.block_bytes * entry.block


def nbytes(type: str, shape: Sequence[int]) -> int:
    return math.prod(shape[:-1]) * row_bytes(type, shape[-1] if shape else 1)
