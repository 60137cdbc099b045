"""Turns outputs into the executor's work, without reading more than a few rows of weights."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ggufsmith import __version__
from ggufsmith.archs.view import Source, View
from ggufsmith.base.context import Context
from ggufsmith.model.build_needs import build_notes
from ggufsmith.model.importance import Importance
from ggufsmith.model.loading import Model
from ggufsmith.planning.block_copies import as_blocks
from ggufsmith.planning.layout import LaidOut, note_oversized
from ggufsmith.planning.outputs import Output
from ggufsmith.planning.plans import Plan
from ggufsmith.planning.work import ColumnWeights, Encoding, Job, Place, Work
from ggufsmith.quant import codec
from ggufsmith.source import view_reading
from ggufsmith.source.stored import Stored

_GRID_PROBES = 8


def plan_work(outputs: Sequence[Output], importance: Importance | None, ctx: Context) -> tuple[Plan, Work]:
    """The outputs are of one source. A tensor that several of them hold is read once."""
    model = outputs[0].model
    # Each calibrated output stores blocks of its own.
    stored = {name: tensor for output in outputs for name, tensor in output.model.stored.items()}
    files: list[LaidOut] = []
    places: dict[tuple[str, int, int], dict[str, list[Place]]] = defaultdict(lambda: defaultdict(list))
    views: dict[tuple[str, int, int], tuple[View, View]] = {}
    for output in outputs:
        for rank, (cuts, laid_out) in enumerate(output.shares):
            for file in laid_out:
                for name, offsets in file.offsets.items():
                    key = name, -1 if isinstance(cuts[name], Source) else rank, id(output.model.tensors[name])
                    views[key] = cuts[name], cuts[name].substituted(output.model.tensors)
                    places[key][output.choice.types[name]].append(Place(len(files), offsets))
                files.append(file)

    names = dict.fromkeys(name for output in outputs for name in output.model.tensors)
    order = {name: index for index, name in enumerate(names)}
    jobs = []
    for index, key in enumerate(sorted(views, key=lambda key: (order[key[0]], key[1]))):
        name, (cut, view) = key[0], views[key]
        encodings = tuple(
            Encoding(type, tuple(found), as_blocks(view, stored, type)) for type, found in places[key].items()
        )
        weights = ColumnWeights(importance, cut) if importance and name in importance.entries else None
        jobs.append(Job(index, name, view, encodings, weights))

    keep_grid = _on_q4_0_grid(stored, jobs)
    if keep_grid:
        ctx.note("The weights are 4-bit integers already. Where they fit q4_0, they are kept as they are.")
    work = Work(
        targets={index: file.target for index, file in enumerate(files)},
        jobs=tuple(jobs),
        stored=stored,
        key=_key(model, files, importance),
        resumable=bool(model.identity),
        keep_grid=keep_grid,
        big_endian=outputs[0].layout.bigendian,
    )
    for output in outputs:
        note_oversized(output.files, output.layout, ctx)
        ctx.note(*build_notes(output.model.metadata, types=output.choice.types.values()))
    planned = (replace(each.file, kind=output.model.file_kind) for output in outputs for each in output.files)
    return Plan(model.architecture, model.parameters, tuple(planned), tuple(ctx.notes)), work


def _on_q4_0_grid(stored: Mapping[str, Stored], jobs: Sequence[Job]) -> bool:
    """Samples a few matrices. Looking for a grid in every block would slow down all ordinary models."""
    packed = [
        job
        for job in jobs
        if job.name.startswith("blk.")
        and any(each.type == "q4_0" and not each.copy_of for each in job.encodings)
    ]
    # Sources often quantize only some kinds of tensor, such as the experts, so each kind gets a look.
    kinds = sorted(
        {job.name.split(".", 2)[2]: job.view for job in packed}.values(), key=lambda view: -view.size
    )
    for view in kinds[:_GRID_PROBES]:
        *leading, (_, height), (_, width) = view_reading.whole(view.shape)
        sample = (
            ((0, height), (0, 32)) if view_reading.is_transposed(view) else ((0, min(height, 8)), (0, width))
        )
        rows = view_reading.read(view, stored, (*[(0, 1)] * len(leading), *sample))
        if codec.on_q4_0_grid(rows.reshape(rows.shape[-2:])):
            return True
    return False


def _key(model: Model, files: Sequence[LaidOut], importance: Importance | None) -> bytes:
    """Every option that changes the bytes shows in a header, or in one of these."""
    digest = hashlib.sha256(
        f"{__version__} {model.identity or os.urandom(16).hex()}".encode(errors="replace")
    )
    for file in files:
        digest.update(file.target.header)
    if importance:
        status = importance.path.stat()
        digest.update(ascii((status.st_size, status.st_mtime_ns, sorted(importance.entries))).encode())
    return digest.digest()[:16]
