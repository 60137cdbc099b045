"""What a cached commit may lack. A cache holds only the files that some program once asked for."""

import re
from collections.abc import Callable
from pathlib import Path

from huggingface_hub import errors, get_cached_repo_tree, try_to_load_from_cache

from ggufsmith.base.context import Context
from ggufsmith.errors import SourceError
from ggufsmith.source.files import TEMPLATE_FOLDER, FolderFiles
from ggufsmith.source.hub.download import Listed
from ggufsmith.source.weights import WEIGHT_SUFFIXES

CARD = "README.md"
_TEMPLATE = "chat_template.jinja"
# What a GGUF loses without each file. Nothing else would tell that one of these is missing.
_LOSSES = {
    "tokenizer_config.json": "its chat template and special tokens",
    "generation_config.json": "its stop tokens",
    _TEMPLATE: "its chat template",
    "special_tokens_map.json": "its special tokens",
    "added_tokens.json": "its added tokens",
    CARD: "its licence and tags",
}
_VITAL = ("tokenizer_config.json", "generation_config.json", _TEMPLATE)
_CHAT_NAME = re.compile(r"instruct|chat|[-_]it\b", re.IGNORECASE)
_CHAT_TOKEN = re.compile(r"im_end|eot_id|end_of_turn|<\|end\|>|\[INST\]|assistant", re.IGNORECASE)


def cached_listing(hub_id: str, snapshot: Path) -> dict[str, Listed] | None:
    try:
        tree = get_cached_repo_tree(hub_id, revision=snapshot.name, cache_dir=snapshot.parents[2])
    except (errors.CachedRepoTreeNotFoundError, ValueError):
        return None
    return {file.path: Listed(file.size) for file in tree}


class Unlisted:
    """A cached commit without its listing, where a file that is not there may yet be on the hub."""

    def __init__(self, hub_id: str, snapshot: Path) -> None:
        self._hub_id = hub_id
        self.snapshot = snapshot
        self._files = FolderFiles(snapshot)
        self.names = self._files.names()

    def is_unknown(self, name: str) -> bool:
        """transformers leaves a mark for each file that it asked for in vain."""
        cache, commit = self.snapshot.parents[2], self.snapshot.name
        return try_to_load_from_cache(self._hub_id, name, cache, commit) is None

    def loss(self, name: str) -> str | None:
        """What may be lost without this file, unless it is known not to exist or another stands in for it."""
        if name not in _LOSSES or not self.is_unknown(name):
            return None
        settings = self._files.json_object("tokenizer_config.json") or {}
        is_covered = {
            _TEMPLATE: settings.get("chat_template"),
            "special_tokens_map.json": settings.get("eos_token"),
            "added_tokens.json": "tokenizer.json" in self.names or "added_tokens_decoder" in settings,
        }
        return None if is_covered.get(name) else _LOSSES[name]

    def is_expected(self, name: str) -> bool:
        """Whether the hub so likely has this file that going on without it would be wrong."""
        # Only a download of the whole repository fetches .gitattributes.
        is_whole = ".gitattributes" in self.names
        if name != _TEMPLATE:
            return name in _VITAL and not is_whole
        if _CHAT_NAME.search(self._hub_id) or not (is_whole or CARD in self.names):
            return True
        return not is_whole and bool(_CHAT_TOKEN.search(self._files.text("tokenizer_config.json") or ""))

    def warn(self, name: str, note: Callable[[str], None]) -> None:
        if loss := self.loss(name):
            note(f"the cache of {self._hub_id} has no {name}; if the hub has one, the model lacks {loss}")


def check_snapshot_folder(hub_id: str, snapshot: Path, ctx: Context) -> None:
    """For a folder in the cache that was given by its path, and is read as it is."""
    present = Unlisted(hub_id, snapshot)
    # Without weights, it was given for its config or its tokenizer.
    is_model = "config.json" in present.names and any(
        name.endswith(WEIGHT_SUFFIXES) for name in present.names
    )
    if (listing := cached_listing(hub_id, snapshot)) is None:
        for name in _VITAL if is_model else ():
            present.warn(name, ctx.note)
        return
    wanted = (name for name in sorted(listing) if name in _LOSSES or name.startswith(f"{TEMPLATE_FOLDER}/"))
    if missing := [name for name in wanted if name != CARD and name not in present.names]:
        problem = (
            f"{snapshot} is a part of {hub_id}, without {', '.join(missing)}; give {hub_id} in its place"
        )
        # Programs often fetch only the files that they name, and a stop token is seldom in this one alone.
        if is_model and set(missing) & set(_VITAL) - {"generation_config.json"}:
            raise SourceError(problem)
        ctx.note(problem)
