"""Fetches remote bytes ahead of the work that will read them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from ggufsmith.source.stored import Span


@contextmanager
def prefetching(spans: Iterable[Span], budget_bytes: int) -> Iterator[None]:
    """`spans` lists the reads to come, in order. It is left alone while no remote file is in use."""
    yield
