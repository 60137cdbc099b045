"""Llama 4's experts, called as all others are.

transformers gives every expert every token, times a routing weight that is mostly zero. Two hooks gather the
row of each token that is not zero, and scatter the results.
"""

import functools
import inspect
from typing import Any

import torch


def takes_all_tokens(module: Any) -> bool:
    return len(inspect.signature(type(module).forward).parameters) == 2


def call_sparsely(module: Any, experts: int) -> None:
    if module._forward_pre_hooks:
        return
    module.register_forward_pre_hook(functools.partial(_gather, experts))
    module.register_forward_hook(functools.partial(_scatter, experts))


def _gather(experts: int, _: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    by_token = args[0].view(experts, -1, args[0].shape[-1]).transpose(0, 1)
    chosen = by_token.detach().norm(dim=-1).argmax(1)
    hidden = by_token[torch.arange(len(chosen), device=chosen.device), chosen]
    # The weights are all 1, and must be part of the gradient's graph.
    return hidden, chosen[:, None], hidden[:, :1] * 0 + 1


def _scatter(experts: int, _: Any, args: tuple[Any, ...], outputs: Any) -> Any:
    tokens = len(outputs)
    rows = args[1].flatten() * tokens + torch.arange(tokens, device=outputs.device)
    return outputs.new_zeros(experts * tokens, outputs.shape[-1]).index_copy(0, rows, outputs)
