"""Downloads into huggingface_hub's cache, with retries, progress and a prompt end on Ctrl-C."""

import errno
import os
import threading
import time
from collections.abc import Collection, Mapping
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, cast

from huggingface_hub import HfApi, constants, errors, get_cached_repo_tree, hf_hub_download, snapshot_download
from huggingface_hub.file_download import repo_folder_name
from tqdm import tqdm

from ggufsmith.base import atomic, system
from ggufsmith.base.context import Context
from ggufsmith.base.sizes import format_size
from ggufsmith.errors import GgufsmithError, OutputError
from ggufsmith.source.background import Background
from ggufsmith.source.hub import client

_FILES_AT_ONCE = 8
# Each try holds several of huggingface_hub's own.
_TRIES = 8
_POLL_SECONDS = 0.1
_SECONDS_TO_STOP = 1.0
_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS)


class Listed(NamedTuple):
    size: int
    # Its name in the cache, if known.
    blob: str | None = None


class _Stopped(BaseException):
    """Ends the other downloads once one has failed or the user has interrupted."""


class _Silent(tqdm):  # type: ignore[type-arg]
    def __init__(self, iterable: Any = None, **_: Any) -> None:
        super().__init__(iterable, disable=True)


class _Transfer:
    """One file's download. `received` never falls, and never passes its size."""

    def __init__(self, hub_id: str, commit: str, name: str, listed: Listed, stopped: threading.Event) -> None:
        self._hub_id = hub_id
        self._commit = commit
        self._name = name
        self._listed = listed
        self._stopped = stopped
        self._is_writing = False
        self.received = 0

    def run(self) -> None:
        about = f"cannot download {self._hub_id}/{self._name}"
        client.with_retries(self._try, about, tries=_TRIES, sleep=self._stopped.wait)
        self.received = self._listed.size

    def remove_partial_files(self) -> None:
        """Ours, and a killed run's: none is ever resumed. The file's lock keeps other runs out."""
        if self._is_writing and self._listed.blob:
            blobs = cache_folder() / repo_folder_name(repo_id=self._hub_id, repo_type="model") / "blobs"
            with suppress(OSError):
                for path in blobs.glob("*.incomplete"):
                    if path.name.startswith(f"{self._listed.blob}."):
                        path.unlink()

    def _try(self) -> None:
        if self._stopped.is_set():
            raise _Stopped
        try:
            with client.translated(self._hub_id, self._commit):
                hf_hub_download(
                    self._hub_id,
                    self._name,
                    revision=self._commit,
                    library_name="ggufsmith",
                    tqdm_class=self._bar_class(),
                )
        except GgufsmithError:
            raise
        except (OSError, RuntimeError, ValueError) as error:
            # hf_xet raises Python's own kinds, with the cause only in the text.
            summary = str(error).strip().partition("\n")[0]
            if any(os.strerror(number) in summary for number in _DISK_FAULTS):
                raise OutputError(
                    f"cannot store {self._hub_id}/{self._name}: {summary}; set HF_HUB_CACHE to another folder"
                ) from error
            raise client.Interrupted(summary[:300]) from error

    def _bar_class(self) -> Any:
        """huggingface_hub reports only to tqdm bars: one each try, and on Xet two for the same bytes."""
        transfer = self

        class Bar(_Silent):
            def __init__(self, *, initial: int = 0, **_: Any) -> None:
                super().__init__()
                transfer._is_writing = True
                self._count = initial

            def update(self, n: float | None = 1) -> None:
                self._count += int(n or 0)
                transfer.received = max(transfer.received, min(self._count, transfer._listed.size))
                # Xet calls from a thread of its own, where an exception stops nothing.
                if transfer._stopped.is_set() and threading.current_thread() is worker:
                    raise _Stopped

        worker = threading.current_thread()
        return Bar


def download(hub_id: str, commit: str, files: Mapping[str, Listed], ctx: Context) -> None:
    """Progress is reported on the caller's thread, so that what the callback raises stops the downloads."""
    _check_room(hub_id, total := sum(listed.size for listed in files.values()))
    stopped = threading.Event()
    transfers = [_Transfer(hub_id, commit, name, listed, stopped) for name, listed in files.items()]
    running: set[Future[None]] = set()
    with Background(_FILES_AT_ONCE) as threads:
        try:
            running.update(threads.submit(transfer.run) for transfer in transfers)
            while running:
                finished, running = wait(running, _POLL_SECONDS, FIRST_EXCEPTION)
                for future in finished:
                    future.result()
                ctx.report("downloading", sum(transfer.received for transfer in transfers), total)
        finally:
            stopped.set()
            _stop(running)
            for transfer in transfers:
                transfer.remove_partial_files()


def _stop(running: Collection[Future[None]]) -> None:
    """A thread that waits on a silent server is left behind."""
    deadline = time.monotonic() + _SECONDS_TO_STOP
    while running and time.monotonic() < deadline:
        # huggingface_hub does this only for a download on the main thread. The name is not public.
        with suppress(ImportError):
            from huggingface_hub.utils._xet import abort_xet_session

            abort_xet_session()  # type: ignore[no-untyped-call]
        running = wait(running, _POLL_SECONDS).not_done


def remember(hub_id: str, revision: str, commit: str) -> None:
    """Has the cache record the commit and its listing, which an offline run needs. This run does not."""

    def record() -> None:
        # Both calls answer from the cache when a request fails, so what they recorded is checked.
        with client.translated(hub_id, revision):
            resolved = HfApi(library_name="ggufsmith").resolve_revision(hub_id, revision=revision).resolved
            configs = ["config.json", "adapter_config.json", "tokenizer_config.json", "README.md"]
            snapshot_download(hub_id, revision=commit, allow_patterns=configs, tqdm_class=cast(Any, _Silent))
        with suppress(errors.CachedRepoTreeNotFoundError):
            if resolved == commit and get_cached_repo_tree(hub_id, revision=commit):
                return
        raise client.Interrupted("the listing was not recorded")

    with suppress(GgufsmithError, OSError), Background(1) as thread:
        thread.submit(client.with_retries, record, hub_id, tries=3).result()


def cache_folder() -> Path:
    return Path(constants.HF_HUB_CACHE).expanduser().absolute()


def _check_room(hub_id: str, needed: int) -> None:
    cache = cache_folder()
    free = system.free_bytes(cache if cache.exists() else atomic.nearest_folder(cache))
    if free is not None and free < needed:
        raise OutputError(
            f"{hub_id} needs {format_size(needed)} in {cache}, which has {format_size(free)} free; "
            "convert with --remote, or point HF_HUB_CACHE at a larger disk"
        )
