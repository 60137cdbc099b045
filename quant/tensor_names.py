"""What a GGUF tensor's name says about it."""

import re
from functools import lru_cache

EMBEDDING = "token_embd.weight"
HEAD = "output.weight"
# The experts of each token, in a layer that routes by the token's id. It alone holds integers.
ROUTING_TABLE = "ffn_gate_tid2eid.weight"

# In the order of precedence that llama-quantize gives them. Fused and latent projections count as attn_v.
_ROLE_PATTERNS = {
    "head": re.compile(r"^output\.weight$"),
    "embedding": re.compile(r"^(per_layer_)?token_embd\.weight$"),
    "attn_v": re.compile(r"attn_(qkv|qkv_gate|kv_b|v)\.weight"),
    "attn_k": re.compile(r"attn_k\.weight"),
    "attn_q": re.compile(r"attn_q\.weight"),
    "attn_output": re.compile(r"attn_output\.weight"),
    "ffn_up": re.compile("ffn_up"),
    "ffn_gate": re.compile("ffn_gate"),
    "ffn_down": re.compile("ffn_down"),
}
ROLES = (*_ROLE_PATTERNS, "other")
_LAYER = re.compile(r"blk\.(\d{1,9})\.")


@lru_cache(maxsize=4096)
def role_of(name: str) -> str:
    return next((role for role, pattern in _ROLE_PATTERNS.items() if pattern.search(name)), "other")


def layer_of(name: str) -> int:
    """The layer's number, or -1 for a tensor outside the layers."""
    found = _LAYER.match(name)
    return int(found[1]) if found else -1


def is_routed(name: str) -> bool:
    """Whether a tensor's first axis counts routed experts."""
    return "_exps." in name or "_chexps." in name
