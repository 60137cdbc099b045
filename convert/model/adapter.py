"""A LoRA adapter as a GGUF file of its own, which llama.cpp applies to the base's file with --lora."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from ggufsmith.archs import registry
from ggufsmith.archs.declaration import GENERAL_TYPES, Declared
from ggufsmith.archs.view import Source, View
from ggufsmith.base.context import Context
from ggufsmith.base.wording import listed
from ggufsmith.model import card
from ggufsmith.model.build_needs import OLDEST_BUILD
from ggufsmith.model.loading import Model, declared_model
from ggufsmith.quant.tensor_names import EMBEDDING
from ggufsmith.source.checkpoint import SourceOptions
from ggufsmith.source.lora.adapters import Adapter
from ggufsmith.source.lora.factors import Change, Factor, change_of
from ggufsmith.source.lora.tracing import NotLowRank, Patches
from ggufsmith.source.lora.unmerged import open_adapter, patches_of, refuse
from ggufsmith.source.stored import Stored

# llama.cpp loads factors for these, and its graphs then pass over them in silence.
_NEVER_ADAPTED = re.compile(
    r"(?:^|\.)(?:attn_(?:q_a|q_b|kv_a_mqa|kv_b|k_b|v_b)|indexer|position_embd|token_types|cls|dense_\d)\."
)
_NOR_WITH_LATENT_ATTENTION = re.compile(r"^output\.|\.attn_q\.")


def load_adapter(source: Any, reading: SourceOptions, ctx: Context, *, fuse_gate_up: bool = False) -> Model:
    """`reading.config` is the base, if the adapter does not name it."""
    checkpoint, adapter = open_adapter(source, reading, ctx)
    base = declared_model(checkpoint.config, None, fuse_gate_up=fuse_gate_up, mtp=False)
    shapes = {leaf.name: leaf.shape for view in base.tensors.values() for leaf in view.leaves()}
    alpha = adapter.alpha()
    changes = _changes(adapter, base, patches_of(adapter, shapes, base.config["model_type"], ctx), alpha)
    roles = [role for each in registry.named(base.architecture) for role in each.unadaptable_in_9222]
    if any(f".{role}." in name for name in changes for role in roles):
        ctx.note(
            f"The file needs a llama.cpp newer than build {OLDEST_BUILD}, which aborts on factors for this "
            "model's o_proj or down_proj. For that build, merge the adapter with --lora."
        )

    stored: dict[str, Stored] = {}
    tensors: dict[str, View] = {}
    for name, change in changes.items():
        factors = {f"{name}.lora_{side}": Factor(change, is_b=side == "b") for side in "ab"}
        a, b = (Source(key, factor.shape) for key, factor in factors.items())
        stored |= factors
        # An embedding is looked up and not multiplied, so llama.cpp takes its factors the other way round.
        tensors |= zip(factors, (b, a.transposed()) if name == EMBEDDING else (a, b), strict=True)

    # gguf's rules for names take a negative count for an adapter's.
    counts = (-sum(change.view.size for change in changes.values()), 0, 0, 0)
    general = card.general_metadata(
        checkpoint.files,
        name=checkpoint.name,
        hub_id=checkpoint.hub_id,
        config={},
        parameter_counts=counts,
        ctx=ctx,
    )
    keys = {"general.architecture": base.architecture, **general, "general.type": GENERAL_TYPES["adapter"]}
    keys |= {"adapter.type": "lora", "adapter.lora.alpha": alpha}
    if tokens := adapter.invocation_tokens():
        keys["adapter.alora.invocation_tokens"] = np.array(tokens, np.uint32)
    return Model(
        base.architecture,
        keys,
        tensors,
        stored,
        replace(base, file_kind="adapter", metadata={}, tensors=tensors, vocab_size=None, cuts={}),
        checkpoint,
        checkpoint.inputs,
        checkpoint.identity,
        checkpoint.float_type,
    )


def _changes(adapter: Adapter, base: Declared, patches: Patches, alpha: float) -> dict[str, Change]:
    touched = {name: view for name, view in base.tensors.items() if patches.keys() & view.sources()}
    is_latent = any(".attn_kv_a_mqa." in name for name in base.tensors)
    if ignored := [
        name
        for name in touched
        if _NEVER_ADAPTED.search(name) or (is_latent and _NOR_WITH_LATENT_ATTENTION.search(name))
    ]:
        refuse(adapter, f"changes {listed(ignored)}")
    changes = {}
    for name, view in touched.items():
        try:
            changes[name] = change_of(view, patches, alpha)
        except NotLowRank:
            refuse(adapter, f"changes {name} by more than two factors can hold")
    return changes
