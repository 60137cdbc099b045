"""Decides every name, type and offset of a conversion, without reading more than a few rows of weights."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ggufsmith import __version__
from ggufsmith.archs.view import Source, View
from ggufsmith.errors import UsageError
from ggufsmith.model.importance import Importance
from ggufsmith.model.loading import Model
from ggufsmith.planning import file_names
from ggufsmith.planning.block_copies import as_blocks
from ggufsmith.planning.layout import LaidOut, lay_out_files
from ggufsmith.planning.options import Options, PathLike
from ggufsmith.planning.plans import Plan
from ggufsmith.planning.tensor_types import Choice, TypeRequest, canonical_outtype, choose_types
from ggufsmith.planning.work import ColumnWeights, Encoding, Job, Place, Work
from ggufsmith.quant import codec
from ggufsmith.source import view_reading

_GRID_PROBES = 8


class Output(NamedTuple):
    """One of the types that a model is to be written in."""

    choice: Choice
    path: Path


def outtypes_of(outtype: str | Sequence[str]) -> list[str]:
    """The canonical names in a list, or in a string with commas. `auto` stays as it is."""
    names = [name.strip() for name in (outtype.split(",") if isinstance(outtype, str) else outtype)]
    if not names:
        raise UsageError("No output type was given. Name one, such as q4_k_m.")
    return list(
        dict.fromkeys("auto" if name.lower() == "auto" else canonical_outtype(name) for name in names)
    )


def choose_outputs(
    model: Model, dest: PathLike | None, outtype: str | Sequence[str], options: Options, notes: list[str]
) -> list[Output]:
    floats = model.checkpoint.float_type if model.checkpoint else "f16"
    automatic = "q4_k_m" if options.has_target else floats
    names = list(dict.fromkeys(automatic if name == "auto" else name for name in outtypes_of(outtype)))
    outputs = []
    for name in names:
        request = TypeRequest(
            name,
            pure=options.pure,
            tensor_types=options.tensor_types,
            output_tensor_type=options.output_tensor_type,
            token_embedding_type=options.token_embedding_type,
            recipe=options.recipe,
            has_importance=options.imatrix is not None or options.calibration is not None,
        )
        choice = choose_types(model, request, notes)
        if options.bigendian and not set(choice.types.values()) <= {"f32", "f16"}:
            raise UsageError(f"--bigendian works with f32 and f16 only, not with {name}. Add --outtype f16.")
        outputs.append(Output(choice, _path(model, dest, choice.label, several=len(names) > 1)))
    if len({output.path for output in outputs}) < len(outputs):
        raise UsageError(f"{', '.join(names)} give files of the same name here. Ask for one at a time.")
    return outputs


def plan_work(
    model: Model, outputs: Sequence[Output], options: Options, importance: Importance | None, notes: list[str]
) -> tuple[Plan, Work]:
    if importance:
        model = replace(model, metadata={**model.metadata, **importance.metadata})
    # Ranks are cut from stand-ins, so that one cut serves a tensor's weights and its importance alike.
    whole = replace(model, tensors={name: Source(name, view.shape) for name, view in model.tensors.items()})
    files: list[LaidOut] = []
    cuts: dict[tuple[str, int], View] = {}
    places: dict[tuple[str, int], dict[str, list[Place]]] = defaultdict(lambda: defaultdict(list))
    for choice, path in outputs:
        for rank, (share, share_path) in enumerate(_shares(whole, choice, path, options)):
            for file in lay_out_files(share, choice, share_path, options):
                for name, offsets in file.offsets.items():
                    key = (name, -1 if share.tensors[name] is whole.tensors[name] else rank)
                    cuts[key] = share.tensors[name]
                    places[key][choice.types[name]].append(Place(len(files), offsets))
                files.append(file)

    order = {name: index for index, name in enumerate(model.tensors)}
    jobs = []
    for index, key in enumerate(sorted(cuts, key=lambda key: (order[key[0]], key[1]))):
        name, cut = key[0], cuts[key]
        view = cut.substituted(model.tensors)
        encodings = tuple(
            Encoding(type, tuple(found), as_blocks(view, model.stored, type))
            for type, found in places[key].items()
        )
        weights = ColumnWeights(importance, cut) if importance and name in importance.entries else None
        jobs.append(Job(index, name, view, encodings, weights))

    keep_grid = _on_q4_0_grid(model, jobs)
    if keep_grid:
        notes.append(
            "The weights are 4-bit integers already. Where they fit q4_0, they are kept as they are."
        )
    work = Work(
        targets={index: file.target for index, file in enumerate(files)},
        jobs=tuple(jobs),
        stored=model.stored,
        key=_key(model, files, importance),
        resumable=bool(model.identity),
        keep_grid=keep_grid,
        big_endian=options.bigendian,
    )
    parameters = sum(view.size for view in model.tensors.values())
    for choice, _ in outputs:
        if choice.fallbacks and not options.is_sharded:
            size = sum(file.file.size for file in files if file.file.outtype == choice.label.lower())
            notes.append(
                f"With its fallbacks, {choice.label} takes {8 * size / parameters:.2f} bits per weight."
            )
    return Plan(model.architecture, parameters, tuple(file.file for file in files), tuple(notes)), work


def _shares(model: Model, choice: Choice, path: Path, options: Options) -> list[tuple[Model, Path]]:
    if not options.is_sharded:
        return [(model, path)]
    from ggufsmith.model import sharding

    ranks = sharding.rank_models(model, options.tp, options.ep, choice.types)
    return [(rank, sharding.rank_path(path, rank)) for rank in ranks]


def _path(model: Model, dest: PathLike | None, label: str, *, several: bool) -> Path:
    checkpoint = model.checkpoint
    if dest is None and checkpoint and checkpoint.hub_id:
        dest = checkpoint.hub_id.replace("/", "-") + "-{ftype}.gguf"
    folder = checkpoint.folder if checkpoint and checkpoint.folder else Path()

    def named(pattern: PathLike | None, ftype: str) -> Path:
        text = None if pattern is None else os.fspath(pattern)
        return file_names.output_path(text, folder, model.metadata, ftype, vocab_only=not model.tensors)

    path = named(dest, label)
    if several and path == named(dest, ""):
        return named(path.with_name(path.name.removesuffix(".gguf") + "-{ftype}.gguf"), label)
    return path


def _on_q4_0_grid(model: Model, jobs: Sequence[Job]) -> bool:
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
        rows = view_reading.read(view, model.stored, (*[(0, 1)] * len(leading), *sample))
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
