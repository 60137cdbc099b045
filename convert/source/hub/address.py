"""The repository that a pasted address of the hub stands for."""

import re
from typing import NamedTuple

from huggingface_hub import constants, errors
from huggingface_hub.utils import parse_hf_uri  # type: ignore[attr-defined]

from ggufsmith.errors import SourceError, UsageError

# The address that git clones, and the pages that huggingface_hub does not parse.
_SAME_REPOSITORY = re.compile(
    r"^((?:\w+://)?[^/]+/[^/]+/[^/]+?)(?:\.git|/discussions\b.*|/settings|/commits/main)$"
)


class Address(NamedTuple):
    hub_id: str
    revision: str | None
    # The file that it points at, or "".
    path: str = ""


def parse_address(text: str, revision: str | None) -> Address:
    # A `Path` keeps only one of the two slashes.
    url = re.sub(r"^(\w+):/+", r"\1://", text.strip())
    url = _SAME_REPOSITORY.sub(r"\1", url.rstrip("/"))
    try:
        uri = parse_hf_uri(url, endpoint=constants.ENDPOINT)
    except (errors.HfUriError, errors.HFValidationError) as error:
        raise SourceError(
            f"{text} is not the address of a model on the hub; give its id (owner/name), "
            "and set HF_ENDPOINT if it is on another hub"
        ) from error
    if uri.type != "model":
        raise SourceError(f"{text} is a {uri.type} on the hub; give a model's address or id")
    if revision is not None and uri.revision not in (None, "main", revision):
        raise UsageError(f"{text} names the revision {uri.revision}, not {revision}; leave out one of them")
    return Address(uri.id, revision or uri.revision, uri.path_in_repo.strip("/"))
