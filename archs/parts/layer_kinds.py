"""Configs that list what kind each layer is."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ggufsmith.archs import kinds
from ggufsmith.archs.config import ABSENT, Config, Hparams, shown
from ggufsmith.archs.facts import FileFacts
from ggufsmith.archs.settings import Field, Setting


@dataclass(frozen=True)
class LayerKinds(Setting):
    """Gives `h.<name>`, which holds each layer's kind as transformers calls it.

    `spellings` are the list's keys, transformers' first. `codes` has each kind under the publisher's code.
    `default` gives the kinds where no list does, and `from_file` the kind of one layer of a file.
    """

    name: str
    spellings: tuple[str, ...]
    codes: Mapping[Any, str]
    default: Callable[[Any], Iterable[str]]
    from_file: Callable[[FileFacts, int], str]

    def _kind(self, item: Any) -> str:
        for code, kind in self.codes.items():
            if item in (code, kind):
                return kind
        raise ValueError(
            f"one of {', '.join(map(shown, dict.fromkeys([*self.codes.values(), *self.codes])))}"
        )

    def _kinds(self, value: Any) -> Any:
        return kinds.list_of(self._kind)(list(value) if isinstance(value, str) else value)

    def read(self, config: Config, h: Hparams) -> None:
        listed = config.value(self.spellings, self._kinds, None)
        if config.problems:
            setattr(h, self.name, ABSENT)
        elif listed is not None and len(listed) < h.layers:
            config.malformed(*config.first(self.spellings), f"a list of {h.layers}, one for each layer")
        else:
            # Some lists go on into the multi-token-prediction layers.
            setattr(h, self.name, tuple(listed or self.default(h))[: h.layers])

    def resolve(self, config: Config, h: Hparams) -> None:
        for key in self.spellings:
            config.resolved.pop(key, None)
        config.resolved[self.spellings[0]] = list(getattr(h, self.name))

    def recover(self, file: FileFacts, config: dict[str, Any]) -> None:
        layers = min(config["num_hidden_layers"], kinds.MAX_LAYERS)
        config[self.spellings[0]] = [self.from_file(file, layer) for layer in range(layers)]


def _leading_dense(dense: int, layers: int) -> list[str]:
    return ["dense" if layer < dense else "sparse" for layer in range(layers)]


def _mlp_kind(file: FileFacts, layer: int) -> str:
    return "dense" if f"blk.{layer}.ffn_down.weight" in file.shapes else "sparse"


class DenseLayers(Setting):
    """Gives `h.dense`, the number of dense layers at the start, where transformers goes by a list of them.

    `lists` are the publisher's keys for that list, in which 0 is a dense layer.
    """

    name = "dense"

    def __init__(self, default: int, *lists: str) -> None:
        self._count = Field("dense", "first_k_dense_replace", kinds.size_or_zero, default)
        self._list = LayerKinds(
            "mlp_types",
            ("mlp_layer_types", *lists),
            {0: "dense", 1: "sparse"},
            lambda h: _leading_dense(h.dense, h.layers),
            _mlp_kind,
        )

    def read(self, config: Config, h: Hparams) -> None:
        self._count.read(config, h)
        self._list.read(config, h)
        if config.problems:
            return
        h.dense = h.mlp_types.count("dense")
        if list(h.mlp_types) != _leading_dense(h.dense, h.layers):
            config.refuse(*config.first(self._list.spellings), "dense layers convert only at the start")

    def resolve(self, config: Config, h: Hparams) -> None:
        self._list.resolve(config, h)
        config.resolved["first_k_dense_replace"] = h.dense

    def keys(self, h: Hparams) -> dict[str, Any]:
        return {"leading_dense_block_count": h.dense}

    def recover(self, file: FileFacts, config: dict[str, Any]) -> None:
        self._list.recover(file, config)
        config["first_k_dense_replace"] = config["mlp_layer_types"].count("dense")
