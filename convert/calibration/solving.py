"""One piece of error-feedback rounding, as a job for a thread or another machine. It needs no torch."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggufsmith.calibration.guides import row_factor
from ggufsmith.errors import naming
from ggufsmith.model.loading import Model
from ggufsmith.quant import codec
from ggufsmith.quant.feedback.factoring import Factor, factor
from ggufsmith.quant.feedback.solver import solve
from ggufsmith.quant.formats import FORMATS, GRIDS
from ggufsmith.quant.tensor_names import EMBEDDING, HEAD

# A type with no solver may still gain from knowing which columns count.
SOLVED_TYPES = frozenset(entry.name for entry in FORMATS.values() if entry.grid or entry.uses_importance)


def head_of(model: Model) -> str:
    return HEAD if HEAD in model.tensors else EMBEDDING


class Rows(NamedTuple):
    """Some rows of a tensor, counted over all of its matrices, and the types to give them."""

    tensor: str
    first: int
    weights: NDArray[np.float32]
    types: tuple[str, ...]
    # The Hessian of these rows' outputs, if they are to make up for each other's errors.
    coupling: NDArray[np.float32] | None = None


class Blocks(NamedTuple):
    tensor: str
    first: int
    type: str
    data: NDArray[np.uint8]
    fallback: str | None


@dataclass(frozen=True)
class Job:
    """Rows that multiply the same inputs. `factors`, by group size, are those that are ready."""

    rows: list[Rows]
    hessian: NDArray[np.float32] | None
    importance: NDArray[np.float32]
    damping: float
    factors: dict[int, Factor]


def run_job(job: Job) -> list[Blocks]:
    factors = dict(job.factors)
    solved = []
    for rows in job.rows:
        coupled = None if rows.coupling is None else row_factor(rows.coupling)
        for kind in rows.types:
            with naming(f"{rows.tensor} as {kind}"):
                if kind not in GRIDS:
                    data, fallback = codec.pack(rows.weights, kind, importance=job.importance), None
                else:
                    group = GRIDS[kind].group
                    if group not in factors:
                        assert job.hessian is not None
                        factors[group] = factor(job.hessian, group, job.damping)
                    data = solve(rows.weights, factors[group], kind, coupled).blocks
                    fallback = factors[group].fallback
            solved.append(Blocks(rows.tensor, rows.first, kind, data, fallback))
    return solved
