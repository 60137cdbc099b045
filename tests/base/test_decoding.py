import io
import json
import random

import pytest

from ggufsmith.base.text import decode_text, json_object, text_stream
from ggufsmith.errors import SourceError

# Detectors take these for other encodings.
TEXTS = ['{"a": "Ġ▁｜Ċ"}', "{}", "a", "", "# coding: cp1252\né", "{{ x }}\té", "+/v8 -", "#\x1b$B€"]
UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]


@pytest.mark.parametrize("encoding", UNICODE)
def test_every_form_of_unicode_gives_the_same_text(encoding):
    for text in TEXTS:
        data = text.replace("\n", "\r\n").encode(encoding)
        assert decode_text(data, "it") == text
        with text_stream(io.BufferedReader(io.BytesIO(data))) as stream:
            assert stream.read() == text


def test_utf_8_is_never_taken_for_a_code_page():
    draw = random.Random(0)
    for _ in range(500):
        top = draw.choice([0x100, 0x250, 0xD800])
        value = {"a": "".join(chr(draw.randrange(top)) for _ in range(draw.randrange(40)))}
        text = draw.choice(["", " ", "\n"]) + json.dumps(value, ensure_ascii=False)
        assert json_object(text.encode(draw.choice(UNICODE[:2])), "it", code_page=True) == value


def test_a_code_page_is_read_only_where_it_is_allowed():
    data = '{"a": "José’s €"}'.encode("cp1252")
    assert json_object(data, "it", code_page=True) == {"a": "José’s €"}
    assert json_object('{"a": "、", "b": 1}'.encode("cp932"), "it", code_page=True)["b"] == 1
    with pytest.raises(SourceError, match="save it as UTF-8"):
        json_object(data, "it")
