"""What each tensor of an adapter does, and to which tensor of the model."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from ggufsmith.archs import registry
from ggufsmith.errors import UnsupportedError
from ggufsmith.source.elements import PLAIN_FLOATS
from ggufsmith.source.lora.adapters import MERGE_WITH_PEFT, Adapter
from ggufsmith.source.lora.places import Place, place_of
from ggufsmith.source.lora.token_rows import TokenRows
from ggufsmith.source.lora.updates import Update
from ggufsmith.source.raw import Whole
from ggufsmith.source.stored import Stored
from ggufsmith.source.wrappers import PEFT_WRAPPER

_FACTOR = re.compile(
    r"(.+?)((?:\.base_layer)*)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.weight)?"
)
_TOKEN_ROWS = re.compile(r"(.+?)(?:\.token_adapter)?\.trainable_tokens_delta(?:\.[^.]+)?")
# Saved with a resized vocabulary, beside the trained copy that takes its place.
_SPARE_COPY = re.compile(r"\.(?:original_module|modules_to_save(?:\.[^.]+)?)\.")
# In the order that a module declares them, which is the order in which PEFT wraps it, innermost first.
_PARAMETER_ORDER = ("gate_up_proj", "gate_proj", "up_proj", "down_proj")

# The rows and columns of one matrix at each whole place, as the live model holds it.
Sides = Mapping[str, tuple[int, int]]


@dataclass
class Changes:
    """By the names that the tensors have in the adapter's model."""

    updates: dict[str, Update] = field(default_factory=dict)
    replacements: dict[str, Stored] = field(default_factory=dict)
    token_rows: dict[str, TokenRows] = field(default_factory=dict)


def changes_of(adapter: Adapter, sides: Sides, model_type: object) -> Changes:
    changes = Changes()
    families = (known for known in registry.architectures() if model_type in known.model_types)
    inputs_first = next((known.inputs_first for known in families), None)
    modules: defaultdict[str, defaultdict[int, dict[str, Stored]]] = defaultdict(lambda: defaultdict(dict))
    for name, tensor in adapter.tensors.items():
        if tensor.dtype not in PLAIN_FLOATS or 0 in tensor.shape:
            raise adapter.fault(f"holds {name} as {tensor.dtype} {list(tensor.shape)}, not as float weights")
        if match := _FACTOR.fullmatch(name):
            modules[match[1]][match[2].count(".")][match[3]] = tensor
        elif match := _TOKEN_ROWS.fullmatch(name):
            ids = adapter.token_ids(match[1])
            if len(tensor.shape) != 2 or tensor.shape[0] != len(ids):
                raise adapter.fault(f"holds {name} as {list(tensor.shape)}, for {len(ids)} trainable tokens")
            changes.token_rows[f"{match[1]}.weight"] = TokenRows(ids, tensor)
        elif (kept := _SPARE_COPY.sub(".", name)) == name or kept not in adapter.tensors:
            changes.replacements[PEFT_WRAPPER.sub("", name)] = tensor
    if adapter.settings.get("trainable_token_indices") and not changes.token_rows:
        raise adapter.fault("lacks the rows of its trainable_token_indices")
    for module, by_depth in modules.items():
        layers = [by_depth[depth] for depth in sorted(by_depth, reverse=True)]
        if parameters := _parameters_of(adapter, module):
            if len(parameters) != len(layers):
                raise adapter.fault(
                    f"has {len(layers)} updates for the {len(parameters)} targets in {module}"
                )
            updates = {
                name: _parameter_update(adapter, name, layer)
                for name, layer in zip(parameters, layers, strict=True)
            }
            changes.updates |= _oriented(adapter, updates, sides, inputs_first)
        elif len(layers) > 1:
            raise adapter.fault(f"has several updates for {module}, which target_parameters does not name")
        else:
            changes.updates[f"{module}.weight"] = _module_update(adapter, module, layers[0], inputs_first)
    if not changes.updates and not changes.replacements and not changes.token_rows:
        raise adapter.fault("holds no tensors")
    return changes


def _parameters_of(adapter: Adapter, module: str) -> list[str]:
    """The module's own parameters that `target_parameters` names."""
    found = set()
    for target in adapter.names_in("target_parameters"):
        owner, _, parameter = target.rpartition(".")
        if f".{module}".endswith(f".{owner}") if owner else module.endswith(".experts"):
            found.add(f"{module}.{parameter}")
    order = {name: position for position, name in enumerate(_PARAMETER_ORDER)}
    return sorted(found, key=lambda name: (order.get(place_of(name).name.split(".")[-1], len(order)), name))


def _pair(
    adapter: Adapter, target: str, layer: Mapping[str, Stored], kind: str = ""
) -> tuple[Whole, Whole, int]:
    """A, B and how many times the rank they hold."""
    a, b, rank = layer.get(f"{kind}A"), layer.get(f"{kind}B"), adapter.rank(target)
    if a is None or b is None:
        raise adapter.fault(f"lacks lora_{kind}{'A' if a is None else 'B'} of {target}")
    if len(a.shape) != 2 or len(b.shape) != 2:
        raise UnsupportedError(f"{adapter.where} adapts the convolution {target}; {MERGE_WITH_PEFT}")
    if a.shape[0] != b.shape[1] or a.shape[0] % rank:
        raise adapter.fault(
            f"has the factors {list(b.shape)} and {list(a.shape)} for {target}, of rank {rank}"
        )
    return Whole(a), Whole(b), a.shape[0] // rank


def _module_update(
    adapter: Adapter, module: str, layer: Mapping[str, Stored], inputs_first: str | None
) -> Update:
    embedding = any(key.startswith("embedding") for key in layer)
    a, b, matrices = _pair(adapter, module, layer, "embedding_" if embedding else "")
    if matrices != 1:
        raise adapter.fault(
            f"has rank {a.stored.shape[0]} for {module}, and its config says {adapter.rank(module)}"
        )
    # PEFT goes by the kind of layer, whatever fan_in_fan_out says.
    transposed = embedding or (inputs_first == "layers" and not module.endswith("lm_head"))
    update = Update(a, b, adapter.scaling(module), 1, transposed)
    lengths = layer.get("magnitude_vector")
    if lengths is None and not adapter.settings.get("use_dora"):
        return update
    if transposed:
        raise UnsupportedError(f"{adapter.where} uses DoRA on the columns of {module}; {MERGE_WITH_PEFT}")
    if lengths is None or lengths.shape != update.shape[1:2]:
        raise adapter.fault(f"lacks DoRA's magnitude for each row of {module}")
    return replace(update, lengths=Whole(lengths))


def _parameter_update(adapter: Adapter, parameter: str, layer: Mapping[str, Stored]) -> Update:
    a, b, matrices = _pair(adapter, parameter, layer)
    return Update(a, b, adapter.scaling(parameter), matrices, transposed=False)


def _oriented(
    adapter: Adapter, updates: dict[str, Update], sides: Sides, inputs_first: str | None
) -> dict[str, Update]:
    """Which way round B @ A lies on stacked experts depends on the model and on PEFT's version."""
    stacked = {name: update for name, update in updates.items() if update.matrices > 1}
    if not stacked:
        return updates
    telling = [name for name, update in stacked.items() if update.shape[1] != update.shape[2]]
    if telling:
        transposed = sides.get(place_of(telling[0]).name) == stacked[telling[0]].shape[:0:-1]
    elif inputs_first == "experts":
        transposed = True
    elif _version(adapter) >= (0, 22):
        transposed = False
    else:
        raise UnsupportedError(
            f"{adapter.where} adapts only square experts ({next(iter(stacked))}), and older releases of PEFT "
            f"lay such an update the other way round; {MERGE_WITH_PEFT}"
        )
    return updates | {name: replace(update, transposed=transposed) for name, update in stacked.items()}


def _version(adapter: Adapter) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d{1,9}", str(adapter.settings.get("peft_version")))[:2]))


def live_sides(name: str, place: Place, shape: tuple[int, ...]) -> tuple[int, int]:
    """The sides of a matrix of the live tensor that the stored tensor `name` is a part of."""
    rows, columns = shape[-2:]
    if name.endswith(".mxfp4"):
        return columns, rows
    return (2 * rows if place.part is not None and place.name.endswith("gate_up_proj") else rows), columns
