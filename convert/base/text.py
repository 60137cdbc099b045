"""The one place where a file's bytes become text, and text becomes JSON."""

import io
import json
import math
from typing import Any

from ggufsmith.errors import SourceError

MAX_JSON_DEPTH = 64


def decode_text(data: bytes, where: str, *, code_page: bool = False) -> str:
    """UTF-8, -16 or -32, without its byte order mark and with plain newlines.

    `code_page` also admits what Windows' tools save. It is a guess, so it is for text that holds no tokens.
    """
    from charset_normalizer import from_bytes

    # Left to judge by how the text looks, the library takes a vocabulary's UTF-8 for GB 18030.
    allowed = [json.detect_encoding(data).removesuffix("-sig"), *(["cp1252", "latin_1"] if code_page else [])]
    found = from_bytes(
        data, steps=1, chunk_size=1, threshold=math.inf, cp_isolation=allowed, preemptive_behaviour=False
    ).best()
    if found is None:
        raise SourceError(f"{where} is not Unicode text; save it as UTF-8")
    return str(found).replace("\r\n", "\n").replace("\r", "\n")


def text_stream(file: io.BufferedReader) -> io.TextIOWrapper:
    """The same text, from a file too long to hold. Reading it may raise `UnicodeError`."""
    return io.TextIOWrapper(file, json.detect_encoding(file.peek(4)))


def decode_json(data: bytes, where: str, *, code_page: bool = False) -> Any:
    text = decode_text(data, where, code_page=code_page)
    too_deep = SourceError(f"{where} is nested deeper than the limit of {MAX_JSON_DEPTH} levels")
    try:
        value = json.loads(text)
    except ValueError as error:
        raise SourceError(f"{where} is not valid JSON ({error}); mend it or download it again") from error
    except RecursionError:
        raise too_deep from None
    level = [[value]]
    for _ in range(MAX_JSON_DEPTH + 1):
        children = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for group in children for child in group if type(child) in (dict, list)]
        if not level:
            return value
    raise too_deep


def json_object(data: bytes, where: str, *, code_page: bool = False) -> dict[str, Any]:
    """`null` counts as an empty object."""
    value = decode_json(data, where, code_page=code_page)
    if not isinstance(value, dict | None):
        raise SourceError(f"{where} must hold a JSON object, not {json.dumps(value)[:40]}")
    return value or {}
