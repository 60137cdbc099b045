"""Which source tensors a declaration took, which it dropped, and what did not fit."""

import re
from collections.abc import Mapping
from functools import cached_property

from ggufsmith.archs.view import Source, View
from ggufsmith.base.wording import listed
from ggufsmith.errors import cut_short

Shapes = Mapping[str, tuple[int, ...]]

MAX_PROBLEMS = 40
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
_LAYER = re.compile(r".*?\.[0-9]{1,9}\.")
# Where multimodal checkpoints keep the language model, longest first.
TEXT_MODEL_WRAPPERS = (
    "model.language_model.",
    "language_model.model.",
    "model.text_model.",
    "language_model.",
)


def _short(name: str) -> str:
    return name if len(name) <= 200 else f"{name[:200]}..."


class TensorUsage:
    """Declarations use published names; this finds them under the prefix that the checkpoint really has."""

    def __init__(self, shapes: Shapes | None, body: str, wrappers: tuple[str, ...]) -> None:
        self.shapes = shapes
        self.taken: dict[str, View] = {}
        self.dropped: dict[str, str] = {}
        self._faults: dict[tuple[str, str], list[str]] = {}
        self._body = self._stored_body = f"{body}."
        if shapes:
            prefixes = (*wrappers, self._body)
            longest = max(map(len, prefixes))
            roots = {name[:longest] for name in shapes}
            self._stored_body = next((p for p in prefixes if any(root.startswith(p) for root in roots)), "")

    def stored_name(self, name: str) -> str:
        if self._stored_body != self._body and name.startswith(self._body):
            return self._stored_body + name[len(self._body) :]
        return name

    @cached_property
    def _layers(self) -> set[str]:
        return {found[0] for name in self.shapes or () if (found := _LAYER.match(name))}

    def has_layer(self, prefix: str) -> bool:
        """Whether any tensor's name starts with `prefix`, which ends at the name's first number."""
        return self.stored_name(prefix) in self._layers

    def has(self, name: str) -> bool:
        return self.shapes is not None and self.stored_name(name) in self.shapes

    def take(self, name: str, shape: tuple[int, ...]) -> View:
        """A view of the expected shape, even if the tensor is not so, so that the declaration can go on."""
        name = self.stored_name(name)
        if self.shapes is not None:
            found = self.shapes.get(name)
            if found is None:
                self.fault("missing", name, f"tensor {name} is missing")
            elif tuple(found) != shape:
                self.fault(
                    "shape",
                    name,
                    f"tensor {name} has shape {list(found)}, but config.json implies {list(shape)}",
                )
        view = self.taken.get(name)
        if view is None or view.shape != shape:
            view = self.taken[name] = Source(name, shape)
        return view

    def left(self) -> list[str]:
        return [name for name in self.shapes or () if name not in self.taken and name not in self.dropped]

    def drop(self, pattern: str, why: str) -> int:
        """Drops what is left and matches at its start. Returns how many those are."""
        matches = re.compile(pattern).match
        names = [name for name in self.left() if matches(name)]
        self.dropped.update(dict.fromkeys(names, why))
        return len(names)

    def fault(self, kind: str, name: str, message: str) -> None:
        self._faults.setdefault((kind, _NUMBER.sub("N", name)), []).append(message)

    def problems(self, architecture: str) -> list[str]:
        """One line for all the tensors that differ only in their numbers and are wrong in the same way."""
        for name in self.left():
            message = (
                f"tensor {_short(name)} is not part of the {architecture} model that config.json describes"
            )
            self.fault("unknown", name, message)
        advice = {
            "missing": "check that the checkpoint is complete and that config.json belongs to it",
            "shape": "use the config.json that was saved with these weights",
            "unknown": "correct the config, or remove the tensor if the model does not use it",
        }
        lines = []
        for (kind, _), messages in self._faults.items():
            lines.append(listed(messages) + (f": {advice.pop(kind)}" if kind in advice else ""))
        return cut_short(lines, MAX_PROBLEMS)
