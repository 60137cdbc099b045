"""The parts of embedding and reranking models."""

from collections.abc import Sequence
from typing import Any

from ggufsmith.archs import kinds
from ggufsmith.archs.builder import Builder
from ggufsmith.archs.config import Hparams
from ggufsmith.archs.modules import POOLING_KEY, POOLINGS, RANK
from ggufsmith.archs.parts.fields import HEADS_FILL_HIDDEN, decoder
from ggufsmith.archs.settings import Field, Require, Setting, Without
from ggufsmith.archs.view import View
from ggufsmith.errors import UnsupportedError


class _Bidirectional(Setting):
    name = "bidirectional"

    def keys(self, h: Hparams) -> dict[str, Any]:
        return {"attention.causal": False}


def encoder(
    *, eps: float, eps_keys: str | tuple[str, ...] = "layer_norm_eps", **sizes: Any
) -> tuple[Setting, ...]:
    """As `decoder`, for a model with layer norms, in which every token attends to all the others."""
    return (
        *decoder(**sizes),
        Field("eps", eps_keys, kinds.real, eps, gguf="attention.layer_norm_epsilon"),
        *map(Without, ("hidden_act", "use_bidirectional_attention")),
        Require("is_causal", False, None, why="llama.cpp runs this architecture as an encoder"),
        Require("is_decoder", False, None, why="llama.cpp runs this architecture as an encoder"),
        HEADS_FILL_HIDDEN,
        _Bidirectional(),
    )


def classifier(m: Builder, weight: View, bias: View | None = None, labels: Sequence[str] = ()) -> None:
    """Ends the model in a score for each row of `weight`. Without `labels`, the config names them."""
    m.put("cls.output", weight, f32=True)
    if bias is not None:
        m["cls.output.bias"] = bias
    named = m.config.get("id2label")
    names = {str(number): str(name) for number, name in named.items()} if isinstance(named, dict) else {}
    m.keys[POOLING_KEY] = RANK
    m.keys["classifier.output_labels"] = list(labels) or [
        names.get(str(row), f"LABEL_{row}") for row in range(weight.shape[0])
    ]


def label_count(m: Builder, weight: str) -> int:
    """The rows of a classifier's `weight`, or 0 if the model does not end in scores for a whole text."""
    classes = str(m.config.get("architectures"))
    if m.modules.pooling or "ForSequenceClassification" not in classes:
        return 0
    named = m.config.get("id2label")
    return (m.shape_of(weight) or (len(named) if isinstance(named, dict) and named else 2,))[0]


def add_pooling(m: Builder, architecture: str, *, is_embedding: bool) -> None:
    """Runs after each declaration, since a model of any family may come with pooling."""
    modules = m.modules
    if lost := [
        dense.folder for dense in modules.dense if m.has(dense.weight) and dense.weight in m.usage.left()
    ]:
        raise UnsupportedError(
            f"llama.cpp has no place in {architecture} for this model's Dense modules ({', '.join(lost)}). "
            "Leave out --sentence-transformers-dense-modules, and apply them to the file's vectors yourself"
        )
    if modules.answers and m.keys.get(POOLING_KEY) != RANK:
        m.notes.append(
            f"The model ranks by the logits of the tokens {modules.answers[0]} and {modules.answers[1]}, but "
            f"llama.cpp has no such score in {architecture}. The file only generates text: compare those "
            "two logits yourself."
        )
    if modules.pooling:
        m.keys[POOLING_KEY] = POOLINGS[modules.pooling]
    elif is_embedding and POOLING_KEY not in m.keys and m.usage.shapes is not None:
        m.notes.append(
            "The checkpoint names no pooling (it has no modules.json that does), so llama.cpp gives "
            "a vector for each token. For one vector per text, give it --pooling mean or --pooling cls."
        )
