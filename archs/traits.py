"""What a declaration tells the other layers about its family, beside its settings and tensors."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field

# llama.cpp's values of expert_gating_func.
SOFTMAX, SIGMOID = 1, 2
ROUTING_KEYS = ("expert_gating_func", "expert_weights_norm", "expert_weights_scale")


@dataclass(frozen=True)
class Router:
    """How llama.cpp's graph weighs the experts, which are `down(silu(gate(x)) * up(x))`. No file tells this.

    `keys` are those of ROUTING_KEYS by which the graph lets a file change it.
    `unsupported` says why our engine cannot compute the experts, if they have another form.
    """

    gating: int = SOFTMAX
    _: KW_ONLY
    normalize: bool = True
    keys: tuple[str, ...] = ()
    unsupported: str | None = None


@dataclass(frozen=True, kw_only=True)
class Tokenizer:
    """What a family's tokenizer files leave unsaid."""

    # The pre-tokenizer's usual name, among the names that give the same ids.
    pre: str | None = None
    # The pre-tokenizer of a vocab.json that comes with no tokenizer class.
    implied_pre: str | None = None
    # The tokens that the family's code gives a role, where its files give none or a wrong id.
    roles: Mapping[str, str] = field(default_factory=dict)
    # Whether llama.cpp's converter writes add_space_prefix even beside a byte-level vocabulary.
    space_prefix_key: bool = False
    # Special tokens that must show in the output, where llama.cpp's parser of chats looks for them.
    visible: tuple[str, ...] = ()
    # What the family's rerankers are asked, with {query} and {document}. They answer "yes" or "no".
    rerank_template: str | None = None
