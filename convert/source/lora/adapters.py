"""A PEFT adapter's settings and tensors, from its folder or from a live model."""

import math
import re
from dataclasses import dataclass
from typing import Any, TypeGuard

from ggufsmith.base.context import Context
from ggufsmith.base.extras import require
from ggufsmith.errors import SourceError, UnsupportedError
from ggufsmith.source import live
from ggufsmith.source.repository import Repository
from ggufsmith.source.stored import Stored
from ggufsmith.source.weights import read_weight_files
from ggufsmith.source.wrappers import strip_wrappers

MERGE_WITH_PEFT = "merge it with PEFT's merge_and_unload, and convert the result"

_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
# The other initialisations (PiSSA, OLoRA, LoftQ, ...) change the base weights as the adapter is loaded.
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")
# Settings that change only how an adapter is trained, or that are dealt with here.
_KNOWN_SWITCHES = (
    "use_rslora",
    "use_dora",
    "eva_config",
    "runtime_config",
    "megatron_config",
    "velora_config",
)
_UNSUPPORTED = ("lora_bias", "layer_replication", "invocation_string")


@dataclass(frozen=True)
class Adapter:
    where: str
    settings: dict[str, Any]
    tensors: dict[str, Stored]

    def __post_init__(self) -> None:
        settings = self.settings
        if (kind := settings.get("peft_type", "LORA")) not in ("LORA", "TRAINABLE_TOKENS"):
            raise UnsupportedError(f"{self.where} is a {kind!s:.40} adapter, not LoRA; {MERGE_WITH_PEFT}")
        variants = (key for key in settings if key.startswith("use_") or key.endswith("_config"))
        used = [key for key in (*_UNSUPPORTED, *variants) if settings.get(key) and key not in _KNOWN_SWITCHES]
        if (start := settings.get("init_lora_weights")) not in _PLAIN_STARTS:
            used.insert(0, f"init_lora_weights={start!s:.40}")
        if used:
            raise UnsupportedError(
                f"{self.where} uses {used[0]}, which is not applied here; {MERGE_WITH_PEFT}"
            )

    def names_in(self, key: str) -> list[str]:
        names = self.settings.get(key)
        return [name for name in names if isinstance(name, str)] if isinstance(names, list) else []

    def rank(self, target: str) -> int:
        rank = self._setting_for(target, "r", "rank_pattern")
        if type(rank) is not int or not 0 < rank < 1 << 24:
            raise self.fault(f"gives {rank!r:.40} as the rank of {target}")
        return rank

    def alpha(self, target: str = "") -> float:
        alpha = self._setting_for(target, "lora_alpha", "alpha_pattern")
        if type(alpha) not in (int, float) or not abs(alpha) < 1e30:
            raise self.fault(f"gives {alpha!r:.40} as lora_alpha of {target or 'all layers'}")
        return float(alpha)

    def scaling(self, target: str) -> float:
        rank = self.rank(target)
        return self.alpha(target) / (math.sqrt(rank) if self.settings.get("use_rslora") else rank)

    def invocation_tokens(self) -> list[int]:
        """An activated LoRA (aLoRA) acts only from these tokens on."""
        ids = self.settings.get("alora_invocation_tokens") or []
        if not _are_token_ids(ids):
            raise self.fault(f"gives {ids!r:.40} as its alora_invocation_tokens")
        return ids

    def token_ids(self, module: str) -> list[int]:
        """The rows that were trained in this embedding or head."""
        ids = self.settings.get("trainable_token_indices") or self.settings.get("token_indices")
        if isinstance(ids, dict):
            # A tied head that the settings do not name shares the embedding's rows.
            named = [value for target, value in ids.items() if module.endswith(target)]
            ids = (named or list(ids.values()))[0]
        if not _are_token_ids(ids):
            raise self.fault(f"gives {ids!r:.40} as the trainable_token_indices of {module}")
        return ids

    def fault(self, cause: str) -> SourceError:
        return SourceError(f"the adapter {self.where} {cause}; save it again with PEFT")

    def _setting_for(self, target: str, key: str, patterns_key: str) -> Any:
        """The first pattern that matches the end of the name wins, as in PEFT."""
        patterns = self.settings.get(patterns_key) or {}
        try:
            for pattern, value in patterns.items():
                if re.fullmatch(rf"(?:.*\.)?(?:{pattern})", target):
                    return value
        except (re.error, AttributeError) as error:
            raise self.fault(f"has an invalid {patterns_key} ({error})") from error
        return self.settings.get(key, 8)


def _are_token_ids(ids: object) -> TypeGuard[list[int]]:
    return isinstance(ids, list) and all(type(each) is int and 0 <= each < 1 << 24 for each in ids)


def from_repository(repository: Repository, ctx: Context) -> Adapter:
    settings = repository.files.json_object("adapter_config.json")
    name = next(filter(repository.has, _WEIGHT_FILES), None)
    if name is None and repository.has("adapters.safetensors"):
        raise UnsupportedError(
            f"{repository} is an adapter in MLX's format; merge it with `mlx_lm.fuse`, and convert the result"
        )
    if settings is None or name is None:
        missing = "adapter_config.json" if settings is None else _WEIGHT_FILES[0]
        raise SourceError(f"{repository} has no {missing}; give the adapter's folder, as PEFT saved it")
    tensors = read_weight_files(repository, [name], ctx).tensors
    return Adapter(str(repository), settings, strip_wrappers(tensors))


def from_model(model: Any) -> list[Adapter]:
    """The adapters that the model's forward pass adds to its weights."""
    peft = require("peft", "a model with adapters")
    layers = [module for module in model.modules() if hasattr(module, "merged_adapters")]
    if any(layer.merged_adapters or layer.disable_adapters for layer in layers):
        raise UnsupportedError(
            "the model's adapters are merged in place or switched off; call merge_and_unload or unload first"
        )
    active = model.active_adapters
    adapters = []
    for name in active() if callable(active) else active:
        state = peft.get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
        raw = model.peft_config[name].to_dict()
        settings = live.config_of({key: sorted(v) if isinstance(v, set) else v for key, v in raw.items()})
        adapters.append(Adapter(repr(name), settings, strip_wrappers(live.live_tensors(state))))
    return adapters
