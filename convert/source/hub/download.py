"""Downloads into huggingface_hub's cache, with progress through our callback."""

import errno
import shutil
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url
from tqdm import tqdm

from ggufsmith.base.context import Context
from ggufsmith.errors import GgufsmithError, NetworkError, OutputError
from ggufsmith.source.hub import client

_FILES_AT_ONCE = 8
# The size of any other file is not worth a request.
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth")


class _Stopped(BaseException):
    """Ends the other downloads once one has failed or the user has interrupted."""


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

        class Bar(tqdm):  # type: ignore[type-arg]
            def __init__(self, *, initial: int = 0, **_: Any) -> None:
                super().__init__(disable=True)
                tally.add(initial)

            def update(self, n: float | None = 1) -> None:
                tally.add(int(n or 0))

        return Bar


def download(hub_id: str, commit: str, names: Sequence[str], ctx: Context) -> None:
    def size_of(name: str) -> int:
        with _reported(hub_id, commit, name):
            return get_hf_file_metadata(hf_hub_url(hub_id, name, revision=commit)).size or 0

    def fetch(name: str) -> None:
        with _reported(hub_id, commit, name):
            hf_hub_download(hub_id, name, revision=commit, library_name="ggufsmith", tqdm_class=bar)

    with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
        total = sum(pool.map(size_of, [name for name in names if name.endswith(_WEIGHT_SUFFIXES)]))
        _check_room(hub_id, total)
        tally = _Tally(total, ctx)
        bar = tally.bar_class()
        try:
            list(pool.map(fetch, names))
        finally:
            tally.stopped = True


def _check_room(hub_id: str, needed: int) -> None:
    cache = Path(constants.HF_HUB_CACHE).expanduser().absolute()
    free = shutil.disk_usage(next(path for path in (cache, *cache.parents) if path.exists())).free
    if needed > free:
        raise OutputError(
            f"{hub_id} needs {needed / 1e9:.1f} GB in {cache}, which has {free / 1e9:.1f} GB free; "
            "convert with --remote, or point HF_HUB_CACHE at a larger disk"
        )


@contextmanager
def _reported(hub_id: str, commit: str, name: str) -> Iterator[None]:
    try:
        yield
    except GgufsmithError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EACCES, errno.EROFS):
            raise OutputError(
                f"cannot store {hub_id}/{name}: {error}; set HF_HUB_CACHE to another folder"
            ) from error
        if not isinstance(error, OSError) and not type(error).__module__.startswith(
            ("httpx", "huggingface_hub")
        ):
            raise
        for cause in (error, error.__cause__):
            response = getattr(cause, "response", None)
            if response is not None and response.status_code in (401, 403, 404):
                client.check_response(response, hub_id, commit)
        summary = str(error).strip().partition("\n")[0]
        raise NetworkError(f"cannot download {hub_id}/{name}: {summary}; run again to go on") from error
