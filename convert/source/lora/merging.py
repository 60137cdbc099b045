"""Lays an adapter over a checkpoint's tensors, with the result that PEFT's own merge has."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from ggufsmith.base.context import Context
from ggufsmith.errors import SourceError, UnsupportedError, cut_short
from ggufsmith.source.elements import row_count
from ggufsmith.source.lora.adapters import Adapter, from_model, from_repository
from ggufsmith.source.lora.places import EMBEDDING, HEAD, Place, place_of
from ggufsmith.source.lora.targets import Changes, changes_of, live_sides
from ggufsmith.source.lora.token_rows import TokenRows, WithTokenRows
from ggufsmith.source.lora.updates import MergedTensor, Patch, Update
from ggufsmith.source.raw import rows_from
from ggufsmith.source.repository import Repository
from ggufsmith.source.stored import Stored
from ggufsmith.source.tiles import same_values

_SHOWN = 8


def merge_adapters(
    tensors: dict[str, Stored], config: dict[str, Any], model: Any, saved: Repository | None, ctx: Context
) -> None:
    """Merges the adapters of a live PEFT model, then a saved one. Either may be None.

    Changes `tensors`, and `config` too if an adapter resizes the vocabulary or unties the head.
    """
    adapters = [] if model is None else from_model(model)
    for adapter in adapters if saved is None else [*adapters, from_repository(saved, ctx)]:
        _merge(tensors, config, adapter, ctx)


def _merge(tensors: dict[str, Stored], config: dict[str, Any], adapter: Adapter, ctx: Context) -> None:
    if adapter.invocation_tokens():
        raise UnsupportedError(
            f"{adapter.where} acts only after its alora_invocation_tokens, so it cannot be merged; "
            "convert_lora_to_gguf writes it as a file of its own"
        )
    base = Base(tensors)
    settings = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    changes = changes_of(adapter, base.sides, config.get("model_type"))
    embedding = base.names.get(Place(EMBEDDING))
    head = base.names.get(Place(HEAD))
    touches_vocabulary = any(
        map(is_vocabulary, (*changes.updates, *changes.replacements, *changes.token_rows))
    )
    if embedding and touches_vocabulary:
        stated = [each["tie_word_embeddings"] for each in (config, settings) if "tie_word_embeddings" in each]
        may_be_tied = not stated or any(stated)
        if may_be_tied and (head is None or same_values(tensors[embedding], tensors[head])):
            tied = _merge_tied(base, embedding, head or HEAD, changes, adapter, ctx)
            config["tie_word_embeddings"] = settings["tie_word_embeddings"] = tied
    for name, tensor in changes.replacements.items():
        base.replace(name, tensor)
    for name, rows in changes.token_rows.items():
        base.set_rows(name, rows)
    for name, update in changes.updates.items():
        base.add(name, update)
    base.apply(adapter)
    if embedding and touches_vocabulary:
        settings["vocab_size"] = row_count(tensors[embedding].shape)


class Base:
    """The checkpoint's tensors, found by the names that a live model gives them."""

    def __init__(self, tensors: dict[str, Stored]) -> None:
        self.tensors = tensors
        self.names = {place_of(name): name for name in tensors}
        self.sides = {
            place.name: live_sides(name, place, tensors[name].shape)
            for place, name in self.names.items()
            if len(tensors[name].shape) > 1
        }
        self._parts: defaultdict[str, list[Place]] = defaultdict(list)
        for place in self.names:
            self._parts[place.name].append(place)
        self.patches: defaultdict[str, list[Patch]] = defaultdict(list)
        self._problems: list[str] = []

    def replace(self, name: str, tensor: Stored) -> None:
        place = place_of(name)
        own = self.names.get(place)
        if own is not None and self._may_replace(name, self.tensors[own].shape, tensor.shape):
            self.tensors[own] = tensor
        elif own is None and place.part is None and (shares := self._shares(place, tensor.shape)):
            for part, rows, shift in shares:
                self.tensors[part] = rows_from(tensor, shift + rows.start, self.tensors[part].shape)
        else:
            self._does_not_fit(name, tensor.shape)

    def set_rows(self, name: str, rows: TokenRows) -> None:
        own = self.names.get(place_of(name))
        if own is None or self.tensors[own].shape[1:] != rows.values.shape[1:]:
            self._does_not_fit(name, rows.values.shape)
            return
        height = self.tensors[own].shape[0]
        new = {number for number in rows.ids if number >= height}
        if new and max(new) - height >= len(new):
            self._problems.append(
                f"the adapter trains token {max(new)}, and {own} has {height} rows; "
                "save it with save_embedding_layers=True"
            )
        else:
            self.tensors[own] = WithTokenRows(self.tensors[own], rows)

    def add(self, name: str, update: Update) -> None:
        place = place_of(name)
        if self.names.get(place, "").endswith(".mxfp4"):
            update = replace(update, transposed=not update.transposed)
        shares = self._shares(place, update.shape)
        if not shares:
            self._does_not_fit(name, update.shape[update.matrices == 1 :])
        for own, rows, shift in shares:
            self.patches[own].append(Patch(update, rows, shift))

    def check(self, adapter: Adapter, *further: str) -> None:
        if problems := [*self._problems, *further]:
            wanted = adapter.settings.get("base_model_name_or_path")
            advice = (
                f"it was trained on {wanted!s:.200}" if wanted else "use the model that it was trained on"
            )
            raise SourceError(
                f"the adapter {adapter.where} does not fit this model; {advice}", *cut_short(problems, _SHOWN)
            )

    def apply(self, adapter: Adapter) -> None:
        self.check(adapter)
        for name, patches in self.patches.items():
            self.tensors[name] = MergedTensor(self.tensors[name], patches)
        self.patches.clear()

    def _shares(self, place: Place, shape: tuple[int, ...]) -> list[tuple[str, range, int]]:
        """Our tensors that hold the rows at `place`, each with those rows and their shift. [] if unfit."""
        wanted = place.rows(shape)
        owners = [place] if place in self.names else self._parts.get(place.name, [])
        shares = []
        for owner in owners:
            own_shape = self.tensors[self.names[owner]].shape
            held = owner.rows(own_shape)
            same_place = owner == place
            if own_shape[-1:] != shape[-1:] or (
                same_place and (own_shape[-2:], held) != (shape[-2:], wanted)
            ):
                return []
            first, last = max(wanted.start, held.start), min(wanted.stop, held.stop)
            if first < last:
                rows = range(first - held.start, last - held.start)
                shares.append((self.names[owner], rows, held.start - wanted.start))
        covers_all_owners = place.part is not None or len(shares) == len(owners)
        return shares if covers_all_owners and sum(len(rows) for _, rows, _ in shares) == len(wanted) else []

    @staticmethod
    def _may_replace(name: str, old: tuple[int, ...], new: tuple[int, ...]) -> bool:
        return old == new or (is_vocabulary(name) and old[1:] == new[1:])

    def _does_not_fit(self, name: str, shape: tuple[int, ...]) -> None:
        owners = self._parts.get(place_of(name).name)
        if not owners:
            self._problems.append(f"the adapter changes {name}, which the model does not have")
            return
        own = self.names[owners[0]]
        self._problems.append(
            f"the adapter takes {name} for {list(shape)}, and {own} is {list(self.tensors[own].shape)}"
        )


def is_vocabulary(name: str) -> bool:
    return place_of(name).name in (EMBEDDING, HEAD)


def _merge_tied(
    base: Base, embedding: str, head: str, changes: Changes, adapter: Adapter, ctx: Context
) -> bool:
    """Takes the changes to a tied embedding and head out of `changes`. Returns whether they stay tied."""
    saved = tuple(f"{module}.weight" for module in adapter.names_in("modules_to_save"))
    copies: dict[str, Stored] = {}
    for name in list(filter(is_vocabulary, changes.replacements)):
        tensor = changes.replacements.pop(name)
        if name.endswith(saved):
            copies[head if place_of(name).name == HEAD else embedding] = tensor
        else:
            base.replace(embedding, tensor)
    # As in PEFT, the head's rows go in last.
    trained = sorted(filter(is_vocabulary, changes.token_rows), key=lambda name: name.endswith(HEAD))
    rows = [changes.token_rows.pop(name) for name in trained]
    for each in rows:
        base.set_rows(embedding, each)
    updated = list(filter(is_vocabulary, changes.updates))
    for name in updated:
        base.add(embedding, changes.updates.pop(name))
    base.apply(adapter)
    shared = base.tensors[embedding]
    updated += trained if len({tuple(each.ids) for each in rows}) > 1 else []
    if updated and not copies:
        ctx.note(
            f"the adapter changes {' and '.join(updated)} of a model whose embedding and head are tied. "
            "As in PEFT's merge both get every change, so the result differs from the unmerged model"
        )
    if adapter.settings.get("ensure_weight_tying") and embedding in copies:
        copies[head] = copies[embedding]
    base.tensors[embedding], base.tensors[head] = copies.get(embedding, shared), copies.get(head, shared)
    tied = base.tensors[embedding] is base.tensors[head]
    if tied:
        del base.tensors[head]
    return tied
