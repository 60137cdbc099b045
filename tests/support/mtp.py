"""Tiny checkpoints with a multi-token-prediction layer."""

import re

import torch

from support import matching, tiny
from support.tiny_configs import LAYERS

# The matrix that joins a token to a hidden state, the norms of those two, and the last norm.
IN_A_MODULE = ("mtp.fc", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm")
APPENDED = tuple(
    f"model.layers.{LAYERS}.{name}" for name in ("eh_proj", "enorm", "hnorm", "shared_head.norm")
)


def joint_names(family):
    names = IN_A_MODULE if family.startswith("qwen") else APPENDED
    if family == "hy_v3":
        names = (*names[:-1], f"model.layers.{LAYERS}.final_layernorm")
    if family == "glm5_next":
        names = [name.replace("model.", "model.language_model.") for name in names]
    return [f"{name}.weight" for name in names]


def with_mtp(family, tmp_path):
    """transformers saves no MTP layers, so the last layer is copied under the names that publishers use."""
    weights = matching.weights_of(tiny.checkpoint(family))
    last = re.compile(rf".*\.layers\.{LAYERS - 1}\.")
    layer = {last.sub("", name): value for name, value in weights.items() if last.match(name)}
    if family in ("glm4_moe", "deepseek_v3"):
        layer["embed_tokens.weight"] = weights["model.embed_tokens.weight"]
        layer["shared_head.head.weight"] = weights["lm_head.weight"]
    prefix = "mtp.layers.0" if family.startswith("qwen") else f"model.layers.{LAYERS}"
    if family == "glm5_next":
        prefix = f"model.language_model.layers.{LAYERS}"
        layer = {name: value for name, value in layer.items() if not name.startswith("hc_")}
    added = {f"{prefix}.{name}": value for name, value in layer.items()}
    hidden, random = tiny.config(family).hidden_size, torch.Generator().manual_seed(3)
    joint, *norms = joint_names(family)
    added[joint] = torch.randn(hidden, 2 * hidden, generator=random) / (20 * hidden)
    added |= {name: 0.5 + torch.rand(hidden, generator=random) for name in norms}
    return matching.altered(tiny.checkpoint(family), tmp_path / "mtp", weights=weights | added), added
