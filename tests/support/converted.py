"""Tiny checkpoints converted once for the whole test run."""

from functools import cache

import ggufsmith
from support import tiny


@cache
def converted(family, outtype="f32", **options):
    """The GGUF file and its source. Both are shared between tests: copy them to change them."""
    source = tiny.checkpoint(family, **options)
    path = source.parent / f"converted-{outtype}.gguf"
    ggufsmith.convert(source, path, outtype)
    return path, source
