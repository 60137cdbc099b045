"""One commit of a hub repository, read through huggingface_hub's cache."""

from builtins import bytes as Bytes
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from huggingface_hub import (
    HfApi,
    constants,
    errors,
    get_cached_repo_tree,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.file_download import REGEX_COMMIT_HASH

from ggufsmith.base.context import Context
from ggufsmith.errors import NetworkError, SourceError, UsageError
from ggufsmith.source.files import TEMPLATE_FOLDER, Files, FolderFiles, read_bytes
from ggufsmith.source.hub import client
from ggufsmith.source.hub.download import download, remember
from ggufsmith.source.hub.remote import RemoteFile
from ggufsmith.source.local import LocalFile
from ggufsmith.source.raw import WeightFile
from ggufsmith.source.repository import Repository, no_such_folder

T = TypeVar("T")

# With a copy in the cache, a silent hub is not worth a long wait.
_PATIENCE_WITH_A_COPY = 3.0
# A conversion that reads one of these reads the others, and one round trip is quicker than seven.
_READ_TOGETHER = {"README.md", "generation_config.json", "tokenizer.json", "tokenizer_config.json"}
_READ_TOGETHER |= {"special_tokens_map.json", "added_tokens.json", "chat_template.jinja"}


@dataclass(frozen=True, eq=False)
class HubFiles(Files):
    """Each small file is downloaded when it is first read. `listing` has every file's size."""

    hub_id: str
    commit: str
    listing: dict[str, int]
    # Why only the cache can be used, if so.
    cut_off: str | None = None

    def names(self) -> list[str]:
        return sorted(name for name in self.listing if name.rpartition("/")[0] in ("", TEMPLATE_FOLDER))

    def bytes(self, name: str) -> Bytes | None:
        if name not in self.listing:
            return None
        together = _READ_TOGETHER & self.listing.keys() if name in _READ_TOGETHER and not self.cut_off else ()
        return read_bytes(self.fetch([name, *together], Context())[0])

    def describe(self, name: str) -> str:
        return f"{self.hub_id}/{name}"

    def cached(self, name: str) -> Path | None:
        found = try_to_load_from_cache(
            self.hub_id, name, Path(constants.HF_HUB_CACHE).expanduser(), self.commit
        )
        return Path(found) if isinstance(found, str) else None

    def fetch(self, names: Sequence[str], ctx: Context) -> list[Path]:
        if missing := {name: self.listing.get(name, 0) for name in names if not self.cached(name)}:
            if self.cut_off:
                raise NetworkError(f"the cache lacks {self.describe(min(missing))}, and {self.cut_off}")
            download(self.hub_id, self.commit, missing, ctx)
        paths = [path for path in map(self.cached, names) if path]
        if len(paths) < len(names):
            raise SourceError(f"the cache of {self.hub_id} is damaged; delete it with `hf cache rm`")
        return paths


class Snapshot(Repository):
    files: HubFiles

    def __init__(self, files: HubFiles, remote: bool, ctx: Context) -> None:
        self.files = files
        self.hub_id = files.hub_id
        self.name = files.hub_id.rpartition("/")[2]
        self._remote = remote
        self._ctx = ctx

    def __str__(self) -> str:
        return self.files.hub_id

    def has(self, name: str) -> bool:
        return name in self.files.listing

    def open(self, names: Sequence[str]) -> list[WeightFile]:
        if self._remote:
            return [RemoteFile(self.files.hub_id, self.files.commit, name) for name in names]
        return [LocalFile(path) for path in self.files.fetch(names, self._ctx)]

    def map(self, read: Callable[[WeightFile], T], files: Sequence[WeightFile]) -> Iterable[T]:
        if not self._remote:
            return map(read, files)
        with ThreadPoolExecutor(16) as pool:
            return list(pool.map(read, files))

    def state(self) -> list[object]:
        return [self.files.hub_id, self.files.commit]

    def inputs(self) -> list[Path]:
        return [path for path in map(self.files.cached, sorted(self.files.listing)) if path]


def open_snapshot(hub_id: str, revision: str | None, remote: bool, ctx: Context) -> Snapshot:
    """Pins the commit that `revision` stands for now, or the cached one if the hub is out of reach."""
    revision = revision or "main"
    if ".." in revision or revision.startswith("/") or not revision.isprintable():
        raise UsageError(f"{revision!r} is not a branch, a tag or a commit")
    cached, is_listed = _cached_files(hub_id, revision)
    if cached is not None and constants.HF_HUB_OFFLINE:
        return Snapshot(replace(cached, cut_off="HF_HUB_OFFLINE is set"), False, ctx)
    try:
        files = _current_files(hub_id, revision, has_copy=cached is not None and not remote)
    except (NetworkError, client.NoSuchRepository) as error:
        if cached is None or remote:
            kind = NetworkError if isinstance(error, NetworkError) else SourceError
            raise kind(f"{no_such_folder(hub_id)}, and {error}") from error
        ctx.note(f"using the cached commit {cached.commit[:12]} of {hub_id}, because {error}")
        return Snapshot(replace(cached, cut_off=str(error)), False, ctx)
    if not (cached and is_listed and cached.commit == files.commit):
        remember(hub_id, revision, files.commit)
    return Snapshot(files, remote, ctx)


def _current_files(hub_id: str, revision: str, *, has_copy: bool) -> HubFiles:
    api, seconds = HfApi(library_name="ggufsmith"), _PATIENCE_WITH_A_COPY if has_copy else 15

    def ask() -> HubFiles:
        with suppress(ValueError, LookupError, TypeError), client.translated(hub_id, revision):
            info = api.model_info(hub_id, revision=revision, timeout=seconds, files_metadata=True)
            if info.sha and info.siblings is not None and REGEX_COMMIT_HASH.fullmatch(info.sha):
                return HubFiles(hub_id, info.sha, {file.rfilename: file.size or 0 for file in info.siblings})
        raise client.Interrupted("the answer does not describe a repository")

    return client.with_retries(ask, "the hub is out of reach", tries=1 if has_copy else 4)


def _cached_files(hub_id: str, revision: str) -> tuple[HubFiles | None, bool]:
    """The cached commit, and whether the cache has its listing. If not, its files stand for all."""
    try:
        folder = Path(snapshot_download(hub_id, revision=revision, local_files_only=True, allow_patterns=[]))
    except (OSError, ValueError):
        return None, False
    with suppress(errors.CachedRepoTreeNotFoundError):
        tree = get_cached_repo_tree(hub_id, revision=folder.name)
        return HubFiles(hub_id, folder.name, {file.path: file.size for file in tree}), True
    return HubFiles(hub_id, folder.name, dict.fromkeys(FolderFiles(folder).names(), 0)), False
