"""transformers' own model without its weights, and where each of them is to be read from.

The family's declaration is run on the live model's parameters as well as on the checkpoint. Inverting
the first and following it with the second gives each parameter as a view of the checkpoint.
"""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import transformers

from ggufsmith.archs.view import Derived, Joined, Source, View
from ggufsmith.archs.view_inversion import invert
from ggufsmith.errors import UnsupportedError, UsageError, WeightError, reported_as
from ggufsmith.model.loading import Model, declared_model
from ggufsmith.quant.tensor_names import HEAD
from ggufsmith.runner.products import Multiply, multiply
from ggufsmith.runner.text import quietly
from ggufsmith.source import view_reading
from ggufsmith.source.tiles import tiles


class Skeleton:
    """Parameters are named as in the live model's `state_dict`."""

    def __init__(self, model: Model, device: str, product: Multiply = multiply) -> None:
        if model.checkpoint is None:
            raise UsageError("running a model needs its Hugging Face checkpoint; a GGUF is not enough")
        self.model = model
        self.multiply = product
        self.device = _checked_device(device)
        with torch.inference_mode(False):
            self.module = _empty_model(model, self.device)
        self.paths = {module: path for path, module in self.module.named_modules()}
        self.embedding = self.module.get_input_embeddings()
        self.head = self.module.get_output_embeddings()
        lists = (part for part in self.module.modules() if isinstance(part, torch.nn.ModuleList))
        self.layers = list(next(lists))

        shapes = {name: tuple(tensor.shape) for name, tensor in self.module.state_dict().items()}
        if HEAD not in model.tensors:
            del shapes[self.weight_name(self.head)]
        fused = any("ffn_gate_up_exps" in name for name in model.tensors)
        # Each GGUF tensor as a view of the live parameters.
        self.tensors = declared_model(model.checkpoint.config, shapes, fuse_gate_up=fused, mtp=False).tensors
        inverses = invert({name: view for name, view in self.tensors.items() if name in model.tensors})
        if HEAD not in model.tensors:
            inverses[self.weight_name(self.head)] = inverses[self.weight_name(self.embedding)]
        # The GGUF tensors that each parameter goes into.
        self.targets = {name: view.sources() for name, view in inverses.items()}
        self.views = {name: _substituted(view, model.tensors) for name, view in inverses.items()}
        if missing := [name for name in shapes if name not in self.views]:
            raise UnsupportedError(f"transformers needs {missing[0]}, which the converted model lacks")

    def weight_name(self, module: Any) -> str:
        return f"{self.paths[module]}.weight"

    def names_in(self, module: Any) -> list[str]:
        return [f"{self.paths[module]}.{name}".lstrip(".") for name in module.state_dict()]

    def read(self, name: str, first: int = 0, stop: int | None = None) -> Any:
        """A parameter, or a range of its first axis, as a new f32 tensor."""
        view = self.views[name].slice(0, first, stop or self.views[name].shape[0])
        array = np.empty(view.shape, np.float32)
        for box in tiles(view):
            part = array[tuple(slice(*limits) for limits in box)]
            part[...] = view_reading.read_f32(view, self.model.stored, box)
            if not np.isfinite(part).all():
                raise WeightError(
                    f"{self.targets[name][0]} has a NaN or an infinity; the checkpoint is damaged"
                )
        return torch.from_numpy(array).to(self.device)

    @contextmanager
    def loaded(self, names: list[str]) -> Iterator[dict[str, Any]]:
        """These parameters hold their weights until the block ends."""
        weights = {name: self.read(name) for name in names}
        try:
            for name, tensor in weights.items():
                assign(self.module, name, tensor)
            yield weights
        finally:
            for name, tensor in weights.items():
                assign(self.module, name, tensor.to("meta"))
            weights.clear()


def assign(root: Any, name: str, tensor: Any) -> None:
    path, _, leaf = name.rpartition(".")
    owner = root.get_submodule(path)
    is_parameter = isinstance(getattr(owner, leaf), torch.nn.Parameter)
    setattr(
        owner,
        leaf,
        torch.nn.Parameter(tensor, requires_grad=tensor.requires_grad) if is_parameter else tensor,
    )


def _substituted(view: View, tensors: Mapping[str, View]) -> View:
    match view:
        case Source():
            return tensors[view.name]
        case Derived():
            return replace(view, base=_substituted(view.base, tensors))
        case Joined():
            return replace(view, parts=tuple(_substituted(part, tensors) for part in view.parts))
    return view


def _checked_device(name: str) -> Any:
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise UsageError(
            f"torch {torch.__version__} sees {torch.cuda.device_count()} CUDA devices, so not {name}; "
            "use the device cpu, or install torch with CUDA"
        )
    return device


def _config(model: Model) -> Any:
    assert model.checkpoint is not None
    raw = copy.deepcopy(model.checkpoint.config)
    # Weights arrive decoded, and the checkpoint's own code is never run.
    for key in ("quantization_config", "auto_map"):
        raw.pop(key, None)
    classes = (getattr(transformers, name, None) for name in raw.get("architectures") or ())
    kind = next((found.config_class for found in classes if found), None)
    kind = kind or transformers.CONFIG_MAPPING[raw["model_type"]]
    config = kind.from_dict(raw | {"model_type": kind.model_type}).get_text_config()
    # transformers overlooks some published spellings of the rope base, such as DBRX's.
    base = model.metadata.get(f"{model.architecture}.rope.freq_base")
    rope = getattr(config, "rope_parameters", None) or {}
    if isinstance(base, float) and rope.get("rope_type") == "default":
        rope["rope_theta"] = base
    return config


def _empty_model(model: Model, device: Any) -> Any:
    about = f"transformers {transformers.__version__} cannot build this model"
    with reported_as(UnsupportedError, Exception, about=about), quietly(), torch.device("meta"):
        module = transformers.AutoModelForCausalLM.from_config(
            _config(model), dtype=torch.float32, experts_implementation="eager", trust_remote_code=False
        )
    module.eval().requires_grad_(False)
    # Buffers that follow from the config, such as rope frequencies, are made as on loading a checkpoint.
    for part in module.modules():
        derived = [name for name in part._non_persistent_buffers_set if getattr(part, name) is not None]
        for name in derived:
            setattr(part, name, torch.zeros_like(getattr(part, name), device=device))
        if derived:
            module._init_weights(part)
    return module
