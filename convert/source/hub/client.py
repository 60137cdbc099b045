"""huggingface_hub's errors as ours, and patience for the requests that it does not repeat."""

import random
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

from huggingface_hub import constants, errors
from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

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


class Busy(Interrupted):
    """The server answered, so the network works and waiting is likely to help."""


class NoSuchRepository(SourceError):
    pass


@contextmanager
def translated(hub_id: str, revision: str) -> Iterator[None]:
    try:
        try:
            yield
        except (errors.LocalEntryNotFoundError, errors.RevisionResolutionError) as error:
            raise error.__cause__ or error from None
    except errors.OfflineModeIsEnabled as error:
        raise NetworkError("the hub is needed, but HF_HUB_OFFLINE is set") from error
    except errors.HFValidationError as error:
        raise NoSuchRepository(f"no repository on the hub can be called {hub_id}") from error
    except errors.HfHubHTTPError as error:
        raise _refusal(error, hub_id, revision) from error
    except Exception as error:
        # The HTTP library beneath is huggingface_hub's choice, so it is known only by name.
        if not type(error).__module__.startswith(("httpx", "huggingface_hub")):
            raise
        raise Interrupted(f"{type(error).__name__}: {error}") from error


def _refusal(error: errors.HfHubHTTPError, hub_id: str, revision: str) -> GgufsmithError:
    response = error.response
    status, message = response.status_code, response.headers.get("X-Error-Message", "")[:200]
    match error:
        case errors.GatedRepoError():
            return NetworkError(f"{hub_id} is gated: accept its terms on its page on the hub, then {_LOG_IN}")
        case errors.RevisionNotFoundError():
            return SourceError(f"{hub_id} has no revision {revision}; give a branch, a tag or a commit of it")
        case errors.RemoteEntryNotFoundError():
            return SourceError(f"{hub_id} has no file {response.url.path.rpartition('/')[2]} at {revision}")
    if message.startswith("Invalid credentials"):
        return NetworkError(f"the hub does not accept your token; {_LOG_IN}")
    at_storage = (
        not str(response.url).startswith(constants.ENDPOINT) and "X-Error-Code" not in response.headers
    )
    if at_storage and status in (400, 401, 403, 404, 410) and not message:
        return Interrupted(f"the address that the hub gave was refused ({status})")
    if status in (401, 404):
        return NoSuchRepository(f"the hub has no repository {hub_id} (if it is private, {_LOG_IN})")
    answer = f"the server answered {status} {message or response.reason_phrase}"
    if status in (408, 429) or status >= 500:
        return Busy(answer, _requested_wait(response.headers) if status in (429, 503) else 0.0)
    return NetworkError(f"cannot read {hub_id}: {answer}")


def _requested_wait(headers: Mapping[str, str]) -> float:
    if (after := headers.get("Retry-After", "")).isdecimal():
        return float(after)
    limit = parse_ratelimit_headers(headers)
    return limit.reset_in_seconds if limit and not limit.remaining else 0.0


def with_retries(
    attempt: Callable[[], T],
    about: str,
    *,
    tries: int | None = None,
    tries_if_busy: int = 0,
    sleep: Callable[[float], object] = time.sleep,
) -> T:
    count = 0
    while True:
        count += 1
        try:
            return attempt()
        except Interrupted as failure:
            if count >= max(tries or len(WAITS) + 1, tries_if_busy if isinstance(failure, Busy) else 0):
                raise NetworkError(f"{about}: {failure}; check the connection and run again") from failure
            # The jitter keeps many workers from coming back at the same moment.
            sleep(min(max(failure.wait, WAITS[count - 1] * random.uniform(0.75, 1.25)), _LONGEST_WAIT))
