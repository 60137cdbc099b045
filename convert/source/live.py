"""Models, state dicts, configs and tokenizers that are objects in this process."""

import json
import tempfile
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggufsmith.base.scratch import Scratch
from ggufsmith.base.text import json_object
from ggufsmith.errors import SourceError, UnsupportedError, UsageError
from ggufsmith.source.elements import CARRIERS, TORCH_NAMES, row_length
from ggufsmith.source.files import FolderFiles
from ggufsmith.source.stored import Stored


class LiveTensor(Stored):
    """A torch tensor on any device, or a numpy array. Only the rows asked for come to the host."""

    def __init__(self, tensor: Any, dtype: str) -> None:
        self._tensor = tensor
        self.shape = tuple(tensor.shape)
        self.dtype = dtype

    def read(self, start: int, stop: int, scratch: Scratch) -> NDArray[Any]:
        rows = scratch.empty((stop - start, row_length(self.shape)), CARRIERS[self.dtype])
        done = 0
        while done < len(rows):
            # Matrix by matrix, since flattening a strided tensor would copy all of it.
            matrix, first = self._matrix_at(start + done)
            part = matrix[first : first + len(rows) - done]
            _copy(part, rows[done : done + len(part)])
            done += len(part)
        return rows

    def _matrix_at(self, row: int) -> tuple[Any, int]:
        if len(self.shape) < 2:
            return self._tensor.reshape(1, -1), 0
        *outer, first = map(int, np.unravel_index(row, self.shape[:-1]))
        return self._tensor[tuple(outer)], first


def _copy(part: Any, out: NDArray[Any]) -> None:
    if isinstance(part, np.ndarray):
        np.copyto(out, part.view(out.dtype) if part.dtype.kind == "V" else part)
    elif out.size:
        import torch

        torch.from_numpy(out.view(np.uint8)).view(part.dtype).copy_(part)


def live_tensors(state: Mapping[Any, Any]) -> dict[str, Stored]:
    tensors: dict[str, Stored] = {}
    for name, value in state.items():
        if str(name).endswith("_extra_state"):
            continue
        if not isinstance(name, str) or not hasattr(value, "dtype"):
            raise UsageError(f"the state dict's entry {name!r} is a {type(value).__name__}, not a tensor")
        if name.endswith(".qweight"):
            # Kernels shift the zeros or reorder the codes on loading, under the same shapes and config.
            raise UnsupportedError(
                f"tensor {name} belongs to a GPTQ or AWQ layer in memory, whose arrangement cannot be told; "
                "convert the checkpoint's folder, with lora= for an adapter"
            )
        dtype = TORCH_NAMES.get(str(value.dtype).removeprefix("torch."))
        if dtype is None:
            raise UnsupportedError(f"tensor {name} has the element type {value.dtype}, which cannot be read")
        tensors[name] = LiveTensor(value if isinstance(value, np.ndarray) else _plain(name, value), dtype)
    return tensors


def _plain(name: str, tensor: Any) -> Any:
    if not hasattr(tensor, "detach"):
        raise UsageError(f"{name} is a {type(tensor).__name__}; give torch tensors or numpy arrays")
    if tensor.is_meta:
        raise SourceError(
            f"tensor {name} is on the meta device and has no values; "
            "load the model without offloading, or convert its folder"
        )
    if hasattr(tensor, "full_tensor"):
        raise UnsupportedError(f"tensor {name} is spread over ranks; gather a full state dict first")
    if hasattr(tensor, "__tensor_flatten__") or str(tensor.layout) != "torch.strided":
        raise UnsupportedError(f"tensor {name} is a {type(tensor).__name__} in a packed form; dequantize it")
    return tensor.detach()


def inner_model(model: Any) -> Any:
    """The transformers model inside wrappers such as DistributedDataParallel, which hide its config."""
    while not hasattr(model, "config") and hasattr(model, "module"):
        model = model.module
    return model


def config_of(config: Any) -> dict[str, Any]:
    """A transformers config or a mapping, as it would be after saving and reading back."""
    if hasattr(config, "to_json_string"):
        text = config.to_json_string(use_diff=False)
    elif isinstance(config, Mapping):
        text = json.dumps(dict(config), default=_as_json)
    else:
        raise UsageError(f"config must be a transformers config, a dict or a path, not {config!r:.80}")
    return json_object(text.encode(), "the config")


def _as_json(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    return value.to_dict() if hasattr(value, "to_dict") else str(value).removeprefix("torch.")


def tokenizer_files(tokenizer: Any) -> dict[str, bytes]:
    if hasattr(tokenizer, "save_pretrained"):
        # Saving is the only interface that every class of tokenizer has.
        with tempfile.TemporaryDirectory() as folder:
            tokenizer.save_pretrained(folder)
            saved = FolderFiles(folder)
            return {name: saved.bytes(name) or b"" for name in saved.names()}
    if hasattr(tokenizer, "to_str"):
        return {"tokenizer.json": tokenizer.to_str().encode()}
    raise UsageError(f"tokenizer must be a tokenizer, a folder or a hub id, not {tokenizer!r:.80}")
