"""One commit of a hub repository, read through huggingface_hub's cache."""

import os
import re
from builtins import bytes as Bytes
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote

from huggingface_hub import constants

from ggufsmith.base.context import Context
from ggufsmith.errors import NetworkError, SourceError, UsageError
from ggufsmith.source.files import TEMPLATE_FOLDER, Files, FolderFiles, read_bytes
from ggufsmith.source.hub import client
from ggufsmith.source.local import LocalFile
from ggufsmith.source.raw import WeightFile
from ggufsmith.source.repository import Repository, no_such_folder

T = TypeVar("T")

_COMMIT = re.compile(r"[0-9a-f]{40}")
# With a copy in the cache, a silent hub is not worth a long wait.
_PATIENCE_WITH_A_COPY = 3.0
# A conversion that reads one of these reads the others, and one round trip is quicker than seven.
_READ_TOGETHER = {"README.md", "generation_config.json", "tokenizer.json", "tokenizer_config.json"}
_READ_TOGETHER |= {"special_tokens_map.json", "added_tokens.json", "chat_template.jinja"}


class HubFiles(Files):
    """Each small file is downloaded when it is first read."""

    def __init__(self, hub_id: str, commit: str, listing: Iterable[str]) -> None:
        self.hub_id = hub_id
        self.commit = commit
        self.listing = frozenset(listing)

    def names(self) -> list[str]:
        return sorted(name for name in self.listing if name.rpartition("/")[0] in ("", TEMPLATE_FOLDER))

    def bytes(self, name: str) -> Bytes | None:
        if name not in self.listing:
            return None
        if not self.cached(name).is_file():
            from ggufsmith.source.hub.download import download

            wanted = _READ_TOGETHER & self.listing if name in _READ_TOGETHER else {name}
            download(
                self.hub_id, self.commit, [one for one in wanted if not self.cached(one).is_file()], Context()
            )
        return read_bytes(self.cached(name))

    def describe(self, name: str) -> str:
        return f"{self.hub_id}/{name}"

    def cached(self, name: str) -> Path:
        return _cache_folder(self.hub_id) / "snapshots" / self.commit / name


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
        hub_id, commit = self.files.hub_id, self.files.commit
        if self._remote:
            from ggufsmith.source.hub.remote import RemoteFile

            return [RemoteFile(hub_id, commit, name) for name in names]
        if missing := [name for name in names if not self.files.cached(name).is_file()]:
            from ggufsmith.source.hub.download import download

            download(hub_id, commit, missing, self._ctx)
        return [LocalFile(self.files.cached(name)) for name in names]

    def map(self, read: Callable[[WeightFile], T], files: Sequence[WeightFile]) -> Iterable[T]:
        if not self._remote:
            return map(read, files)
        with ThreadPoolExecutor(16) as pool:
            return list(pool.map(read, files))

    def state(self) -> list[object]:
        return [self.files.hub_id, self.files.commit]

    def inputs(self) -> list[Path]:
        return [path for path in map(self.files.cached, sorted(self.files.listing)) if os.path.isfile(path)]


def open_snapshot(hub_id: str, revision: str | None, remote: bool, ctx: Context) -> Snapshot:
    """Pins the commit that `revision` stands for now, or the cached one if the hub is out of reach."""
    revision = revision or "main"
    if ".." in revision or revision.startswith("/") or not revision.isprintable():
        raise UsageError(f"{revision!r} is not a branch, a tag or a commit")
    cached = _cached_files(hub_id, revision)
    if cached is not None and client.is_offline():
        return Snapshot(cached, False, ctx)
    try:
        files = _current_files(hub_id, revision, has_copy=cached is not None and not remote)
    except (NetworkError, client.NoSuchRepository) as error:
        if cached is None or remote:
            kind = NetworkError if isinstance(error, NetworkError) else SourceError
            raise kind(f"{no_such_folder(hub_id)}, and {error}") from error
        ctx.note(f"using the cached commit {cached.commit[:12]} of {hub_id}, because {error}")
        return Snapshot(cached, False, ctx)
    if revision != files.commit and (cached is None or cached.commit != files.commit):
        _remember(hub_id, revision, files.commit)
    return Snapshot(files, remote, ctx)


def _current_files(hub_id: str, revision: str, *, has_copy: bool) -> HubFiles:
    url = f"{constants.ENDPOINT}/api/models/{hub_id}/revision/{quote(revision, safe='')}"

    def ask() -> HubFiles:
        with client.streamed(
            url, client.hub_headers(), _PATIENCE_WITH_A_COPY if has_copy else 15
        ) as response:
            client.check_response(response, hub_id, revision)
            response.read()
        with suppress(ValueError, LookupError, TypeError):
            info = response.json()
            if _COMMIT.fullmatch(info["sha"]):
                return HubFiles(hub_id, info["sha"], (str(entry["rfilename"]) for entry in info["siblings"]))
        raise client.Interrupted("the answer does not describe a repository")

    return client.with_retries(ask, "the hub is out of reach", tries=1 if has_copy else 4)


def _cache_folder(hub_id: str) -> Path:
    return Path(constants.HF_HUB_CACHE).expanduser() / f"models--{hub_id.replace('/', '--')}"


def _cached_files(hub_id: str, revision: str) -> HubFiles | None:
    folder, commit = _cache_folder(hub_id), revision
    with suppress(OSError, ValueError):
        commit = (folder / "refs" / revision).read_text("ascii").strip()
    snapshot = folder / "snapshots" / commit
    if not _COMMIT.fullmatch(commit) or not os.path.isdir(snapshot):
        return None
    return HubFiles(hub_id, commit, FolderFiles(snapshot).names())


def _remember(hub_id: str, revision: str, commit: str) -> None:
    """Downloads by commit leave no reference in the cache, and an offline run needs one."""
    with suppress(OSError):
        reference = _cache_folder(hub_id) / "refs" / revision
        reference.parent.mkdir(parents=True, exist_ok=True)
        reference.write_text(commit, "ascii")
