"""What calibration solved: each matrix's checksum, and its squared error against the source.

Error feedback may move any one weight far, so no rule tells its work from damage. The checksum proves the
bytes, and the error proves the source. The record's size follows from the tensors' shapes alone, so a plan
can count it before anything is solved.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggufsmith.errors import SourceError, UnsupportedError
from ggufsmith.gguf_io.header import MetaValue
from ggufsmith.gguf_io.keys import SOLVED_PREFIX
from ggufsmith.quant.formats import GGML_IDS

VERSION = 1
_VERSION_KEY = SOLVED_PREFIX + "version"
_TENSORS_KEY = SOLVED_PREFIX + "tensors"
# The first two have an item for each tensor, and the others one for each matrix of each tensor.
_ARRAYS = {"types": np.int32, "matrices": np.uint32, "checksums": np.uint32, "errors": np.float32}
_NOT_SOLVED = -1
_TYPE_NAMES = {number: name for name, number in GGML_IDS.items()}


class Entry(NamedTuple):
    """One tensor. `type` is None if calibration left it to plain rounding."""

    type: str | None
    # The CRC-32 of each matrix's bytes.
    checksums: NDArray[np.uint32]
    errors: NDArray[np.float32]


Record = Mapping[str, Entry]


def blank_entry(shape: tuple[int, ...], type: str | None = None) -> Entry:
    count = math.prod(shape[:-2])
    return Entry(type, np.zeros(count, np.uint32), np.zeros(count, np.float32))


def record_metadata(record: Record) -> dict[str, MetaValue]:
    if not record:
        return {}
    entries = record.values()
    arrays = (
        [_NOT_SOLVED if entry.type is None else GGML_IDS[entry.type] for entry in entries],
        [len(entry.errors) for entry in entries],
        np.concatenate([entry.checksums for entry in entries]),
        np.concatenate([entry.errors for entry in entries]),
    )
    metadata: dict[str, MetaValue] = {_VERSION_KEY: VERSION, _TENSORS_KEY: list(record)}
    for (name, dtype), values in zip(_ARRAYS.items(), arrays, strict=True):
        metadata[SOLVED_PREFIX + name] = np.asarray(values, dtype)
    return metadata


def read_record(metadata: Mapping[str, MetaValue], about: object) -> Record:
    """Empty for a file that has none."""
    if not any(key.startswith(SOLVED_PREFIX) for key in metadata):
        return {}
    version, names = metadata.get(_VERSION_KEY), metadata.get(_TENSORS_KEY)
    if isinstance(version, int | np.integer) and version > VERSION:
        raise UnsupportedError(
            f"{about} has a record of calibration of version {version}, and this release reads up to "
            f"{VERSION}. Upgrade ggufsmith."
        )
    arrays = [np.asarray(metadata.get(SOLVED_PREFIX + name, ())) for name in _ARRAYS]
    types, counts, checksums, errors = arrays
    if not (
        isinstance(version, int | np.integer)
        and isinstance(names, list)
        and [(array.ndim, array.dtype.type) for array in arrays] == [(1, kind) for kind in _ARRAYS.values()]
        and len(names) == len(types) == len(counts)
        and counts.sum() == len(checksums) == len(errors)
    ):
        raise SourceError(f"{about} is damaged: its {SOLVED_PREFIX}* keys do not agree. Convert it again.")
    cuts = np.cumsum(counts)[:-1]
    kinds = map(_TYPE_NAMES.get, types.tolist())
    entries = map(Entry, kinds, np.split(checksums, cuts), np.split(errors, cuts))
    return dict(zip(map(str, names), entries, strict=True))


def without_tensors(
    metadata: Mapping[str, MetaValue], changed: set[str], about: object
) -> dict[str, MetaValue]:
    """The metadata of a copy in which these tensors are rounded anew."""
    kept = {name: entry for name, entry in read_record(metadata, about).items() if name not in changed}
    others = {key: value for key, value in metadata.items() if not key.startswith(SOLVED_PREFIX)}
    return others | record_metadata(kept if any(entry.type for entry in kept.values()) else {})
