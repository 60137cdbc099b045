"""A file of one commit on the hub, read by range requests."""

import re
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from huggingface_hub import constants, get_session, hf_hub_url, hf_raise_for_status
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from ggufsmith.errors import NetworkError, SourceError
from ggufsmith.source.hub import client
from ggufsmith.source.local import LocalFile
from ggufsmith.source.prefetch import DistantFile

_CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+)")
# Enough to tell what kind of file it is.
_START_BYTES = 32
# A server that ignores Range sends everything before the bytes we want. We put up with this much a file.
SKIP_ALLOWANCE = 256 << 20
_IGNORED_RANGES_IN_A_ROW = 3


class CannotStream(NetworkError):
    pass


class RemoteFile(DistantFile):
    """Pickled without a token or a signed address: each process uses its own user's token."""

    def __init__(self, hub_id: str, commit: str, name: str, url: str | None = None, size: int | None = None):
        self._hub_id = hub_id
        self._commit = commit
        self._name = name
        self._url = url or hf_hub_url(hub_id, name, revision=commit)
        self._size = size
        self._start = b""
        # Where the hub last sent us. Going straight there spares its rate limit.
        self._location: str | None = None
        self._location_was_reused = False
        self._wasted_locations = 0
        self._skipped = 0
        self._ignored_ranges = 0

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return RemoteFile, (self._hub_id, self._commit, self._name, self._url, self._size)

    def __str__(self) -> str:
        return f"{self._hub_id}/{self._name}"

    @property
    def size(self) -> int:
        if self._size is None:
            start = memoryview(bytearray(_START_BYTES))
            self._start = bytes(start[: self._receive(0, start, threading.Event())])
        assert self._size is not None
        return self._size

    def fetch(self, offset: int, buffer: memoryview, cancelled: threading.Event) -> None:
        stop = offset + buffer.nbytes
        if stop <= len(self._start):
            buffer[:] = self._start[offset:stop]
        elif self._receive(offset, buffer, cancelled) < buffer.nbytes:
            raise SourceError(f"{self} is truncated: it ends before byte {stop:,}")

    def _receive(self, offset: int, buffer: memoryview, cancelled: threading.Event) -> int:
        """Fills the buffer, or as much of it as the file has. Each retry asks only for what is missing."""
        done = 0
        while done < buffer.nbytes and (self._size is None or offset + done < self._size):
            done += client.with_retries(
                lambda done=done: self._request(offset + done, buffer[done:], cancelled),  # type: ignore[misc]
                f"cannot read {self}",
                sleep=cancelled.wait,
            )
        return done

    def _request(self, offset: int, buffer: memoryview, cancelled: threading.Event) -> int:
        """One try. It counts as a success if any of the wanted bytes arrive."""
        if cancelled.is_set():
            raise NetworkError(f"reading {self} was cancelled")
        url = self._location or self._url
        # The token is for the hub alone. On a redirect to another host the client drops it.
        at_hub = urlsplit(url)[:2] == urlsplit(self._url)[:2]
        headers = build_hf_headers(library_name="ggufsmith") if at_hub else {}
        headers |= {"Range": f"bytes={offset}-{offset + buffer.nbytes - 1}", "Accept-Encoding": "identity"}
        done, seconds = 0, max(constants.HF_HUB_DOWNLOAD_TIMEOUT, 30)
        try:
            with (
                client.translated(self._hub_id, self._commit),
                get_session().stream("GET", url, headers=headers, timeout=seconds) as response,
            ):
                if response.status_code == 416 and offset == 0:
                    self._size = 0
                    return 0
                self._check_status(response, url)
                skip = self._bytes_to_skip(response, offset)
                for chunk in response.iter_raw():
                    wanted = memoryview(chunk)[skip : skip + buffer.nbytes - done]
                    buffer[done : done + len(wanted)] = wanted
                    done += len(wanted)
                    # Reading a range to its end keeps the connection; a whole file is not worth it.
                    if cancelled.is_set() or (done == buffer.nbytes and skip + len(wanted) < len(chunk)):
                        break
                    skip = max(0, skip - len(chunk))
        except client.Interrupted:
            if not done:
                raise
        if not done and self._size:
            raise client.Interrupted("the answer ended before the bytes that were asked for")
        return done

    def _check_status(self, response: Any, url: str) -> None:
        reused, redirected = url != self._url, bool(response.history)
        at_storage = (reused or redirected) and "X-Error-Code" not in response.headers
        if at_storage and response.status_code in (400, 401, 403, 404, 410):
            # An address that fails at its first reuse may be signed for one range only.
            self._wasted_locations = 0 if self._location_was_reused else self._wasted_locations + reused
            self._location = None
            raise client.Interrupted(f"the address that the hub gave was refused ({response.status_code})")
        hf_raise_for_status(response)
        if reused:
            self._location_was_reused = True
        elif redirected and self._wasted_locations < 2:
            self._location, self._location_was_reused = str(response.url), False

    def _bytes_to_skip(self, response: Any, offset: int) -> int:
        """How much of the body comes before `offset`. Also checks that it is a part of the same file."""
        if response.headers.get("Content-Encoding", "identity") != "identity":
            raise self._unusable("compresses what it sends")
        if response.status_code == 206:
            stated = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
            if stated is None or int(stated[1]) > offset:
                raise client.Interrupted("the server sent another range than the one asked for")
            first, size = int(stated[1]), int(stated[2])
        else:
            length = response.headers.get("Content-Length", "")
            if not length.isdecimal():
                raise self._unusable("ignores range requests")
            first, size = 0, int(length)
        if self._size not in (None, size):
            raise client.Interrupted(f"the server now gives {size:,} bytes as its size, not {self._size:,}")
        self._size, skip = size, offset - first
        if skip and self._skipped + skip > SKIP_ALLOWANCE:
            self._ignored_ranges += 1
            if self._ignored_ranges >= _IGNORED_RANGES_IN_A_ROW:
                raise self._unusable("ignores range requests")
            raise client.Interrupted("the server ignored the range")
        self._skipped += skip
        if response.status_code == 206:
            self._ignored_ranges = 0
        return skip

    def _unusable(self, habit: str) -> CannotStream:
        return CannotStream(f"the server of {self} {habit}, so it cannot be streamed; leave out --remote")


class AwaitedFile(RemoteFile):
    """A file that is to be downloaded. Until it has `arrived`, what planning reads comes by ranges."""

    def __init__(self, hub_id: str, commit: str, name: str, size: int, download: Callable[[], None]) -> None:
        super().__init__(hub_id, commit, name, size=size or None)
        self._download = download
        self._local: LocalFile | None = None

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return super().__reduce__() if self._local is None else (LocalFile, (self._local.path,))

    def arrived(self, path: Path) -> None:
        self._local, self.is_distant = LocalFile(path), False

    def fetch(self, offset: int, buffer: memoryview, cancelled: threading.Event) -> None:
        if self._local is None:
            try:
                return super().fetch(offset, buffer, cancelled)
            except CannotStream:
                self._download()
        assert self._local is not None
        return self._local.read_into(offset, buffer)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        read = super().read_into if self._local is None else self._local.read_into
        read(offset, buffer)

    def release(self, offset: int, length: int) -> None:
        if self._local is not None:
            self._local.release(offset, length)
