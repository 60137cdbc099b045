"""Which activations are the inputs of which GGUF matrix, and in what order of columns."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggufsmith.archs.view import Derived, Joined, Mapped, Source, View
from ggufsmith.quant.tensor_names import is_routed
from ggufsmith.runner.products import Listener
from ggufsmith.runner.skeleton import Skeleton
from ggufsmith.source import view_reading


class Matrices(NamedTuple):
    """GGUF tensors that multiply the same inputs, and which matrix of theirs does (an expert or a head)."""

    tensors: tuple[str, ...]
    matrix: int = 0


class Wiring:
    def __init__(self, skeleton: Skeleton) -> None:
        self._skeleton = skeleton
        self._protected = skeleton.model.protected_types()
        self._columns: dict[str, NDArray[np.intp] | None] = {}
        self._rows: dict[str, NDArray[np.intp]] = {}

    def tensors_of(self, parameter: str) -> list[str]:
        """A tensor joined from several parameters counts for the first, so that no token is seen twice."""
        return [
            name
            for name in self._skeleton.targets[parameter]
            if name not in self._protected and self._skeleton.tensors[name].sources()[0] == parameter
        ]

    def is_per_head(self, tensor: str) -> bool:
        """llama.cpp applies such a tensor inside the attention, where transformers does before it."""
        return len(self.shape(tensor)) == 3 and not is_routed(tensor)

    def shape(self, tensor: str) -> tuple[int, ...]:
        return self._skeleton.tensors[tensor].shape

    def columns(self, tensor: str, along_rows: bool) -> NDArray[np.intp] | None:
        """For each column of the tensor, which of its parameter's inputs it multiplies. None if none does."""
        if tensor not in self._columns:
            view = self._skeleton.tensors[tensor]
            found = _probe(view, ((0, 1), (0, view.shape[-1])), along_rows)
            self._columns[tensor] = found if np.array_equal(np.sort(found), np.arange(len(found))) else None
        return self._columns[tensor]

    def rows(self, tensor: str, along_rows: bool) -> NDArray[np.intp]:
        """For each row of the tensor, which it gives of the outputs of its parameters, end to end."""
        if tensor not in self._rows:
            view = self._skeleton.tensors[tensor]
            self._rows[tensor] = _probe(view, ((0, view.shape[-2]), (0, 1)), not along_rows)
        return self._rows[tensor]


def _probe(view: View, box: view_reading.Box, by_column: bool) -> NDArray[np.intp]:
    """Reads the box from parameters whose elements are the numbers of their own columns, or else rows."""
    leaves = {leaf.name: leaf.shape[-2] for leaf in view.leaves()}
    # The rows of several parameters are numbered one after the other.
    firsts = dict(zip(leaves, itertools.accumulate(leaves.values(), initial=0), strict=False))

    def numbers(leaf: Source, start: int, stop: int) -> NDArray[np.float32]:
        shape = (stop - start, leaf.shape[-1])
        rows = np.arange(start, stop)[:, None] % leaf.shape[-2] + firsts[leaf.name]
        return np.broadcast_to((np.arange(shape[1]) if by_column else rows).astype(np.float32), shape)

    first_matrix = [(0, 1)] * (len(view.shape) - 2)
    return view_reading.gather(_unmapped(view), (*first_matrix, *box), numbers).ravel().astype(np.intp)


def _unmapped(view: View) -> View:
    match view:
        case Mapped():
            return _unmapped(view.base)
        case Derived():
            return replace(view, base=_unmapped(view.base))
        case Joined():
            return replace(view, parts=tuple(map(_unmapped, view.parts)))
    return view


class Recorder(Listener):
    """Keeps the inputs of each GGUF matrix until they are taken."""

    def __init__(self, wiring: Wiring, matrix: int = 0) -> None:
        self._wiring = wiring
        self._matrix = matrix
        self._heard: list[tuple[str, Any, bool]] = []
        self._per_head: list[tuple[str, Any, bool]] = []
        self._found: list[tuple[Matrices, Any]] = []
        # A layer's second run repeats some products of its first, such as those of shared experts.
        self._seen: set[str] = set()

    def inputs(self, parameter: str, inputs: Any, along_rows: bool) -> Any:
        if parameter not in self._seen:
            self._seen.add(parameter)
            for tensor in self._wiring.tensors_of(parameter):
                heard = self._per_head if self._wiring.is_per_head(tensor) else self._heard
                heard.append((tensor, inputs, along_rows))
        return inputs

    def groups(self, parameter: str, inputs: Any) -> None:
        for tensor in filter(self._wiring.is_per_head, self._wiring.tensors_of(parameter)):
            self._found += [(Matrices((tensor,), group), rows) for group, rows in enumerate(inputs.detach())]

    def attention(self, queries: Any, attend: Callable[[Any], Any]) -> None:
        """Latent attention: llama.cpp takes a key matrix to the queries, a value matrix to mixed latents."""
        batch, heads, tokens, _ = queries.shape
        for tensor, latents, along_rows in self._per_head:
            if self._wiring.columns(tensor, along_rows) is None:
                inputs = queries[..., : self._wiring.shape(tensor)[-1]]
            else:
                inputs = attend(latents.reshape(batch, 1, tokens, -1).expand(-1, heads, -1, -1))
            self._found += [
                (Matrices((tensor,), head), inputs[:, head].flatten(0, 1)) for head in range(heads)
            ]
        self._per_head = []

    def take(self) -> Iterator[tuple[Matrices, Any]]:
        """The matrices heard since the last call, with their inputs as [tokens, columns]."""
        sharing: dict[tuple[int, bytes], list[str]] = defaultdict(list)
        arranged = {}
        for tensor, inputs, along_rows in self._heard:
            columns = self._wiring.columns(tensor, along_rows)
            if columns is not None and len(columns) == inputs.shape[-1]:
                key = id(inputs), columns.tobytes()
                sharing[key].append(tensor)
                flat = inputs.detach().reshape(-1, len(columns))
                arranged[key] = flat if (np.diff(columns) == 1).all() else flat[:, columns]
        found = [(Matrices(tuple(tensors), self._matrix), arranged[key]) for key, tensors in sharing.items()]
        found += self._found
        self._heard, self._found = [], []
        return iter(found)
