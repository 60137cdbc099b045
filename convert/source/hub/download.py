"""Downloads into huggingface_hub's cache, with progress through our callback."""

import errno
import shutil
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from huggingface_hub import HfApi, constants, hf_hub_download, snapshot_download
from tqdm import tqdm

from ggufsmith.base.context import Context
from ggufsmith.errors import GgufsmithError, NetworkError, OutputError
from ggufsmith.source.hub import client

_FILES_AT_ONCE = 8


class _Stopped(BaseException):
    """Ends the other downloads once one has failed or the user has interrupted."""


class _Silent(tqdm):  # type: ignore[type-arg]
    def __init__(self, iterable: Any = None, **_: Any) -> None:
        super().__init__(iterable, disable=True)


class _Tally:
    def __init__(self, total: int, ctx: Context) -> None:
        self.stopped = False
        self._done = 0
        self._total = total
        self._ctx = ctx
        self._lock = threading.Lock()

    def add(self, count: int) -> None:
        if self.stopped:
            raise _Stopped
        with self._lock:
            self._done += count
            self._ctx.report("downloading", min(self._done, self._total), self._total)

    def bar_class(self) -> Any:
        """huggingface_hub reports progress only to a tqdm class."""
        tally = self

        class Bar(_Silent):
            def __init__(self, *, initial: int = 0, **_: Any) -> None:
                super().__init__()
                tally.add(initial)

            def update(self, n: float | None = 1) -> None:
                tally.add(int(n or 0))

        return Bar


def download(hub_id: str, commit: str, sizes: Mapping[str, int], ctx: Context) -> None:
    def fetch(name: str) -> None:
        about = f"{hub_id}/{name}"
        try:
            with client.translated(hub_id, commit):
                hf_hub_download(hub_id, name, revision=commit, library_name="ggufsmith", tqdm_class=bar)
        except (OSError, client.Interrupted) as error:
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EACCES, errno.EROFS):
                raise OutputError(
                    f"cannot store {about}: {error}; set HF_HUB_CACHE to another folder"
                ) from error
            summary = str(error).strip().partition("\n")[0]
            raise NetworkError(f"cannot download {about}: {summary}; run again to go on") from error

    _check_room(hub_id, total := sum(sizes.values()))
    tally = _Tally(total, ctx)
    bar = tally.bar_class()
    with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
        try:
            list(pool.map(fetch, sizes))
        finally:
            tally.stopped = True


def remember(hub_id: str, revision: str, commit: str) -> None:
    """Has the cache record the commit and its listing, which an offline run needs. This run does not."""
    with suppress(GgufsmithError, OSError), client.translated(hub_id, revision):
        HfApi(library_name="ggufsmith").resolve_revision(hub_id, revision=revision)
        configs = ["config.json", "adapter_config.json", "tokenizer_config.json", "README.md"]
        snapshot_download(hub_id, revision=commit, allow_patterns=configs, tqdm_class=cast(Any, _Silent))


def _check_room(hub_id: str, needed: int) -> None:
    cache = Path(constants.HF_HUB_CACHE).expanduser().absolute()
    free = shutil.disk_usage(next(path for path in (cache, *cache.parents) if path.exists())).free
    if needed > free:
        raise OutputError(
            f"{hub_id} needs {needed / 1e9:.1f} GB in {cache}, which has {free / 1e9:.1f} GB free; "
            "convert with --remote, or point HF_HUB_CACHE at a larger disk"
        )
