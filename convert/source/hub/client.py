"""Requests through huggingface_hub's HTTP client, with our retries and our errors."""

import random
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from huggingface_hub import constants
from huggingface_hub.errors import OfflineModeIsEnabled
from huggingface_hub.utils import build_hf_headers, get_session  # type: ignore[attr-defined]

from ggufsmith.errors import GgufsmithError, NetworkError, SourceError

T = TypeVar("T")

# Seconds before each further try: about four minutes in all.
WAITS = (0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 15.0, 30.0, 60.0, 60.0, 60.0)
_LONGEST_WAIT = 600.0
_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"


class Interrupted(NetworkError):
    """A failure that a later try may not meet. `wait` is what the server asked for."""

    def __init__(self, problem: str, wait: float = 0.0) -> None:
        super().__init__(problem)
        self.wait = wait


class Denied(NetworkError):
    """The server answered, and said no."""


class NoSuchRepository(SourceError):
    pass


def is_offline() -> bool:
    return bool(constants.HF_HUB_OFFLINE)


def hub_headers() -> dict[str, str]:
    """The user's token among them."""
    return build_hf_headers(library_name="ggufsmith")


@contextmanager
def streamed(url: str, headers: Mapping[str, str], timeout: float | None = None) -> Iterator[Any]:
    """The response to a GET, after redirects. The client sends no token on to another host."""
    seconds = timeout or max(constants.HF_HUB_DOWNLOAD_TIMEOUT, 30)
    try:
        with get_session().stream("GET", url, headers=dict(headers), timeout=seconds) as response:
            yield response
    except OfflineModeIsEnabled as error:
        raise NetworkError("the hub is needed, but HF_HUB_OFFLINE is set") from error
    except Exception as error:
        # By module, because huggingface_hub 1 is built on httpx and 2 on httpx2.
        if isinstance(error, GgufsmithError) or not type(error).__module__.startswith("httpx"):
            raise
        raise Interrupted(f"{type(error).__name__}: {error}") from error


def check_response(response: Any, hub_id: str, revision: str) -> None:
    status, code = response.status_code, response.headers.get("X-Error-Code")
    if status < 300:
        return
    if code == "GatedRepo":
        raise Denied(f"{hub_id} is gated: accept its terms on its page on the hub, then {_LOG_IN}")
    if code == "RevisionNotFound":
        raise SourceError(f"{hub_id} has no revision {revision}; give a branch, a tag or a commit of it")
    if code == "EntryNotFound":
        raise SourceError(f"{hub_id} has no file {response.url.path.rpartition('/')[2]} at {revision}")
    message = response.headers.get("X-Error-Message", "")[:200]
    if message.startswith("Invalid credentials"):
        raise Denied(f"the hub does not accept your token; {_LOG_IN}")
    if code == "RepoNotFound" or status in (401, 404):
        raise NoSuchRepository(f"the hub has no repository {hub_id} (if it is private, {_LOG_IN})")
    answer = f"the server answered {status} {message or response.reason_phrase}"
    if status in (408, 429) or status >= 500:
        raise Interrupted(answer, _requested_wait(response.headers) if status in (429, 503) else 0.0)
    raise Denied(f"cannot read {hub_id}: {answer}")


def _requested_wait(headers: Mapping[str, str]) -> float:
    if (after := headers.get("Retry-After", "")).isdecimal():
        return float(after)
    spent = re.search(r"r=0\s*;\s*t=(\d+)", headers.get("RateLimit", ""))
    return float(spent[1]) if spent else 0.0


def with_retries(
    attempt: Callable[[], T],
    about: str,
    *,
    tries: int | None = None,
    sleep: Callable[[float], object] = time.sleep,
) -> T:
    for wait in WAITS[: None if tries is None else tries - 1]:
        try:
            return attempt()
        except Interrupted as failure:
            # The jitter keeps many workers from coming back at the same moment.
            sleep(min(max(failure.wait, wait * random.uniform(0.75, 1.25)), _LONGEST_WAIT))
    try:
        return attempt()
    except Interrupted as failure:
        raise NetworkError(f"{about}: {failure}; check the connection and run again") from failure
