"""Serves a transformers model's routed experts from an engine. The model keeps its own router."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ggufsmith.base.extras import require
from ggufsmith.errors import UsageError
from ggufsmith.quant.engine.weights import Experts

if TYPE_CHECKING:
    import torch

    from ggufsmith.engine.serving import Engine
else:
    torch = require("torch", "Attaching the engine to a model")

_EXPERTS_MODULE = re.compile(r"(?:.*\.)?(?:layers|blocks)\.([0-9]+)\.[^.]+\.experts")


class EngineExperts(torch.nn.Module):  # type: ignore[misc]
    """Called as transformers calls its own experts. It has no parameters, and passes no gradient."""

    def __init__(self, engine: "Engine", layer: int, shapes: list[tuple[int, ...]]) -> None:
        super().__init__()
        self.engine = engine
        self.layer = layer
        self.shapes = shapes

    def forward(self, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
        return self.engine.forward(
            self.layer, hidden_states, expert_ids=top_k_index, expert_weights=top_k_weights
        )

    def extra_repr(self) -> str:
        return f"layer {self.layer} of {self.engine!r}"


def attach(engine: "Engine", model: Any, layers: Mapping[int, Experts]) -> None:
    """Replaces every layer's experts or, if the model and the file differ, none."""
    if not isinstance(model, torch.nn.Module):
        raise UsageError(f"attach takes a transformers model, not {type(model).__name__}.")
    found = [
        (int(match[1]), name, _shapes(module))
        for name, module in model.named_modules()
        if (match := _EXPERTS_MODULE.fullmatch(name))
    ]
    if not found:
        raise UsageError(f"{type(model).__name__} has no routed experts laid out as transformers 5 does.")
    problems = []
    for layer, name, shapes in found:
        if layer not in layers:
            problems.append(f"The file has no experts that the engine can run for {name}.")
        elif shapes not in _layouts(layers[layer]):
            problems.append(
                f"{name} has weights {shapes}, and the file's gate is {layers[layer].gate.shape}."
            )
    depth = getattr(model.config.get_text_config(), "num_hidden_layers", 0) if hasattr(model, "config") else 0
    served = {layer for layer, _, _ in found}
    problems += [
        f"Layer {n} has experts in the file and none in the model."
        for n in layers
        if n < depth and n not in served
    ]
    if problems:
        raise UsageError(*(f"{problem} Load the model that the file was made from." for problem in problems))
    for layer, name, shapes in found:
        parent, _, child = name.rpartition(".")
        setattr(model.get_submodule(parent), child, EngineExperts(engine, layer, shapes))


def _shapes(module: Any) -> list[tuple[int, ...]]:
    if isinstance(module, EngineExperts):
        return module.shapes
    return [tuple(weight.shape) for name, weight in module.named_parameters() if "scale" not in name]


def _layouts(experts: Experts) -> list[list[tuple[int, ...]]]:
    """The parameter shapes of fused experts, and of DBRX's."""
    count, width, hidden = experts.gate.shape
    return [[(count, 2 * width, hidden), (count, hidden, width)], [(count * width, hidden)] * 3]
