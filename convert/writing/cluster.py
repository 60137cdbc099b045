"""Runs planned work on Ray. A task writes one whole file, so machines never share one."""

import contextlib
import io
import itertools
import logging
import os
import pickle
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from unittest import mock

import numpy as np

from ggufsmith import __version__
from ggufsmith.base import extras
from ggufsmith.errors import GgufsmithError, NetworkError, UnsupportedError
from ggufsmith.planning.work import Work
from ggufsmith.writing import executor, writer
from ggufsmith.writing.work_units import limits_for

_RETRIES = 5
_POLL_SECONDS = 1.0
_LEAST_SHARED_BYTES = 100_000
# Keeps an embedded cluster on the loopback interface, and Ray's reports to its makers off.
_LOCAL_ENVIRONMENT = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}


class Workers:
    def __init__(self, ray: Any, threads: int | None, max_memory: int | None) -> None:
        self._ray = ray
        self._threads = threads
        self._max_memory = max_memory
        self._cores = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]

    def fill(self, work: Work, report: Callable[[int], None]) -> None:
        """A lost worker's task runs again elsewhere, and goes on from its file's recorded position."""
        parts = [part for part in work.by_target() if part.jobs]
        # A core a task while there are files enough, and more when there are few.
        narrowest = min(filter(None, self._cores), default=1)
        threads = self._threads or max(1, min(narrowest, sum(self._cores) // max(len(parts), 1)))
        size = sum(target.size for target in work.targets.values())
        task = self._task(_write_part, min(threads, narrowest))
        before = writer.recorded_bytes(work)
        running = [task.remote(part, threads, self._max_memory, size, __version__) for part in parts]
        try:
            while running:
                finished, running = self._ray.wait(running, num_returns=len(running), timeout=_POLL_SECONDS)
                for result in finished:
                    self._get(result)
                report(writer.recorded_bytes(work) - before)
        finally:
            # Nothing may still be writing when the files are kept or deleted.
            for result in running:
                self._ray.cancel(result, force=True)
            if running:
                self._ray.wait(running, num_returns=len(running), timeout=30)

    def map(self, function: Callable[[Any], Any], jobs: Iterable[Any]) -> Iterator[Any]:
        """Results in order, with only as many jobs under way as keep the cluster busy."""
        task = self._task(_call, 1)
        stored: dict[int, Any] = {}
        started = (task.remote(function, *_JobPickler(self._ray, stored).arguments(job)) for job in jobs)
        running = deque(itertools.islice(started, 2 * max(1, sum(self._cores))))
        while running:
            yield self._get(running.popleft())
            running.extend(itertools.islice(started, 1))

    def _task(self, function: Callable[..., Any], cores: int) -> Any:
        return self._ray.remote(num_cpus=cores, max_retries=_RETRIES, scheduling_strategy="SPREAD")(function)

    def _get(self, result: Any) -> Any:
        try:
            return self._ray.get(result)
        except self._ray.exceptions.RayError as error:
            cause = getattr(error, "cause", error)
            if isinstance(cause, GgufsmithError):
                raise cause from None
            reason = str(cause).strip().rpartition("\n")[2]
            raise NetworkError(
                f"The Ray cluster failed a task: {reason}\nEvery node needs ggufsmith {__version__}, "
                "and must see the source and the output at the same paths."
            ) from error


class _JobPickler(pickle.Pickler):
    """Stores a large array in Ray once, however many jobs hold it, as a wide matrix's all hold one factor."""

    def __init__(self, ray: Any, stored: dict[int, Any]) -> None:
        self._pickled = io.BytesIO()
        super().__init__(self._pickled)
        self._ray = ray
        self._stored = stored
        self._references: list[Any] = []

    def arguments(self, job: Any) -> list[Any]:
        """The job without its large arrays, and then Ray's references to these."""
        self.dump(job)
        return [self._pickled.getvalue(), *self._references]

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, np.ndarray) or value.nbytes < _LEAST_SHARED_BYTES:
            return None
        if id(value) not in self._stored:
            self._stored[id(value)] = self._ray.put(value)
            weakref.finalize(value, self._stored.pop, id(value))
        self._references.append(self._stored[id(value)])
        return len(self._references) - 1


class _JobUnpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, arrays: tuple[Any, ...]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._arrays = arrays

    def persistent_load(self, place: int) -> Any:
        return self._arrays[place]


@contextlib.contextmanager
def connected(address: str, threads: int | None, max_memory: int | None) -> Iterator[Workers]:
    """Joins the cluster, or starts one for `local`. The caller's own connection is used and kept."""
    with sealed() if address == "local" else contextlib.nullcontext():
        ray = extras.require("ray", "--ray")
        ours = not ray.is_initialized()
        if ours:
            _connect(ray, address, threads)
    try:
        yield Workers(ray, threads, max_memory)
    finally:
        if ours:
            ray.shutdown()


@contextlib.contextmanager
def sealed() -> Iterator[None]:
    """A cluster started in this block listens on loopback only, and calls nobody."""
    with mock.patch.dict(os.environ, _LOCAL_ENVIRONMENT):
        node = extras.require("ray._private.node", "--ray local")
        constants = extras.require("ray._private.ray_constants", "--ray local")
        # The dashboard's process asks the cloud providers' metadata addresses where it is running, even with
        # the dashboard and the usage reports turned off. Ray has no switch for that, and we do not need it.
        with (
            mock.patch.object(node.Node, "start_api_server", lambda *arguments, **keywords: None),
            mock.patch.object(constants, "ENABLE_RAY_CLUSTER", False),
        ):
            yield


def _connect(ray: Any, address: str, cores: int | None) -> None:
    # Ray sizes the object store by the machine's memory, and takes its pages only as they are used.
    local = {"include_dashboard": False, "num_cpus": cores}
    try:
        ray.init(
            address, logging_level=logging.ERROR, log_to_driver=False, **(local if address == "local" else {})
        )
    except (OSError, RuntimeError, ValueError) as error:
        raise NetworkError(
            f"Cannot reach Ray at {address}: {error}\n`ray status` shows a cluster's address."
        ) from error


def _write_part(work: Work, threads: int, max_memory: int | None, output_bytes: int, version: str) -> None:
    if version != __version__:
        raise UnsupportedError(
            f"A Ray node has ggufsmith {__version__}, and this machine {version}. Install one everywhere."
        )
    executor.execute(work, limits_for(threads, max_memory, output_bytes))


def _call(function: Callable[[Any], Any], pickled: bytes, *arrays: Any) -> Any:
    return function(_JobUnpickler(pickled, arrays).load())
