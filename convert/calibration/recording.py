"""Measures the solved blocks against their source, for the record that `verify` holds a file to."""

import math
import zlib
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ggufsmith.archs.view import View
from ggufsmith.base import parallel
from ggufsmith.base.context import Context
from ggufsmith.base.scratch import Scratch
from ggufsmith.gguf_io.solved_record import Record, blank_entry
from ggufsmith.model.loading import Model
from ggufsmith.planning.block_copies import as_blocks
from ggufsmith.planning.outputs import Output
from ggufsmith.quant import codec, formats
from ggufsmith.source import view_reading
from ggufsmith.source.stored import Stored
from ggufsmith.source.tiles import slabs


def with_records(output: Output, source: Model, ctx: Context) -> Output:
    """`output` holds solved blocks wherever its tensors are not the source's."""
    return replace(output, records=tuple(_record(output, cuts, source, ctx) for cuts, _ in output.shares))


def _record(output: Output, cuts: Mapping[str, View], source: Model, ctx: Context) -> Record:
    solved, types = output.model, output.choice.types
    record = {
        name: blank_entry(cut.shape, types[name])
        for name, cut in cuts.items()
        if solved.tensors[name] is not source.tensors[name]
    }
    views = {name: cuts[name].substituted(source.tensors) for name in record}
    finished: list[str] = []

    def measure(item: tuple[str, int, view_reading.Box], scratch: Scratch) -> None:
        name, matrix, leading = item
        blocks = as_blocks(cuts[name].substituted(solved.tensors), solved.stored, types[name])
        assert blocks is not None, "a rank's share is whole blocks"
        pair = (_matrix_of(view, leading) for view in (blocks, views[name]))
        found = _measure(next(pair), next(pair), types[name], solved.stored, scratch)
        record[name].checksums[matrix], record[name].errors[matrix] = found
        finished.append(name)

    total = sum(math.prod(view.shape[:-2]) for view in views.values())
    matrices = (
        (name, *place)
        for name, view in views.items()
        for place in enumerate(view_reading.matrices(view.shape))
    )
    parallel.run(
        matrices, measure, ctx.threads, tick=lambda: ctx.report("recording", len(finished), total, "matrices")
    )
    return record


def _matrix_of(view: View, leading: view_reading.Box) -> View:
    for axis, span in enumerate(leading):
        view = view.slice(axis, *span)
    return view


def _measure(
    blocks: View, weights: View, type: str, stored: Mapping[str, Stored], scratch: Scratch
) -> tuple[int, float]:
    checksum, error, width = 0, 0.0, blocks.shape[-1]
    for slab in slabs(weights, width):
        scratch.reset()
        rows = view_reading.gather(
            blocks,
            (*slab.box[:-1], (0, width)),
            lambda leaf, a, b: stored[leaf.name].read_blocks(a, b, scratch),
        )
        packed = np.ascontiguousarray(rows).reshape(-1, width)
        checksum = zlib.crc32(packed.data, checksum)
        for box, tile in slab.read(weights, stored, scratch):
            start, stop = (formats.row_bytes(type, column) for column in box[-1])
            error += float(codec.compare(packed[:, start:stop], type, tile)[0].sum(dtype=np.float64))
    return checksum, error
