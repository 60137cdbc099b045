import random

import pytest

from support import llama


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    """Some 30,000 characters of seeded words."""
    words = llama.TEXT.split()
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text(" ".join(random.Random(0).choices(words, k=6000)), encoding="utf-8")
    return path
