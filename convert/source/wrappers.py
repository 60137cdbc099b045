"""The parts that training wrappers add to tensor names."""

import re
from collections.abc import Iterable, Mapping
from typing import TypeVar

from ggufsmith.errors import SourceError

T = TypeVar("T")

# torch.compile, FSDP, activation checkpointing and Lightning wrap a module at any depth.
_ANYWHERE = re.compile(
    r"(?:^|(?<=\.))"
    r"(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|_forward_module|_original_module)\."
)
# DistributedDataParallel, PEFT and TRL's value-head model wrap only the whole.
_IN_FRONT = re.compile(r"(?:module\.|base_model\.model\.|pretrained_model\.)+")
_ADAPTER_PART = re.compile(r"\.(?:lora_\w+|modules_to_save|trainable_tokens_\w+|ia3_l)(?:\.|$)")
# Where PEFT keeps the module that it has wrapped.
PEFT_WRAPPER = re.compile(r"\.(?:base_layer|original_module|token_adapter)(?=\.)")


def plain_name(name: str) -> str:
    if name.startswith("_") or "._" in name:
        name = _ANYWHERE.sub("", name)
    front = _IN_FRONT.match(name)
    return name[front.end() :] if front else name


def strip_wrappers(tensors: Mapping[str, T]) -> dict[str, T]:
    plain: dict[str, T] = {}
    for name, tensor in tensors.items():
        short = plain_name(name)
        if short in plain:
            raise SourceError(
                f"tensor {short} is there twice, with and without a wrapper's prefix; keep only one of them"
            )
        plain[short] = tensor
    return plain


def adapter_tensor(names: Iterable[str]) -> str | None:
    """The first tensor that belongs to an adapter, and not to the model that it adapts."""
    return next((name for name in names if _ADAPTER_PART.search(name)), None)


def without_adapters(tensors: Mapping[str, T]) -> dict[str, T]:
    """An adapted model's own tensors, under the names that they had before PEFT wrapped them."""
    own = ((name, tensor) for name, tensor in tensors.items() if not _ADAPTER_PART.search(name))
    return {PEFT_WRAPPER.sub("", name): tensor for name, tensor in own}
