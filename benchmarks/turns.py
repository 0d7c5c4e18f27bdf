"""Times contenders in turns, each kind in a process of its own with its own settings."""

import concurrent.futures
import importlib
import importlib.util
import multiprocessing
import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

Work = Callable[[], object]

ENVIRONMENT = {
    # With glibc's defaults a large output is page-faulted afresh on every call, for everyone.
    "MALLOC_MMAP_THRESHOLD_": str(1 << 30),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 32),
    "MALLOC_ARENA_MAX": "1",
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "CUDA_VISIBLE_DEVICES": "",
}
PROCESSES = {
    "tensorflow": {"TF_ENABLE_ONEDNN_OPTS": "0"},
    "onednn": {"TF_ENABLE_ONEDNN_OPTS": "1"},
    "memory": {"TF_ENABLE_ONEDNN_OPTS": "0", "TF_CPU_ALLOCATOR_USE_BFC": "true"},
    "torch": {},
    "onnxruntime": {},
}


class Contender(NamedTuple):
    """`builder(*arguments, **cell)` gives the work to time, or None if it cannot do that cell."""

    process: str
    builder: str  # module.function within this package
    arguments: tuple[Any, ...] = ()


_work: dict[str, Work | None] = {}


def _start(threads: int) -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-threads:])


def _build(contender: Contender, cell: dict[str, Any]) -> Any:
    module, function = contender.builder.split(".")
    builder = getattr(importlib.import_module(f"benchmarks.{module}"), function)
    return builder(*contender.arguments, **cell)


def _prepare(name: str, contender: Contender, cell: dict[str, Any]) -> bool:
    _work[name] = _build(contender, cell)
    return _work[name] is not None


def _forget() -> None:
    _work.clear()


def _turn(name: str) -> float:
    """The best of at least two calls and 20 ms: the first call finds the caches cold."""
    work, times = _work[name], list[float]()
    assert work
    while len(times) < 2 or sum(times[1:]) < 0.02:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


class Arena:
    """Processes that are confined to the same `threads` cores."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._pools: dict[str, concurrent.futures.Executor] = {}

    def _in(self, process: str, function: Callable[..., Any], *arguments: Any) -> Any:
        if process not in self._pools:
            spawn = multiprocessing.get_context("spawn")
            self._pools[process] = concurrent.futures.ProcessPoolExecutor(
                1, spawn, _start, (self.threads,)
            )
        counts = dict.fromkeys(["TF_NUM_INTRAOP_THREADS", "OMP_NUM_THREADS"], str(self.threads))
        with mock.patch.dict(os.environ, ENVIRONMENT | PROCESSES[process] | counts):
            return self._pools[process].submit(function, *arguments).result()

    def evaluate(self, contender: Contender, cell: dict[str, Any]) -> Any:
        return self._in(contender.process, _build, contender, cell)

    def race(
        self, contenders: dict[str, Contender], cell: dict[str, Any], rounds: int = 7
    ) -> dict[str, float]:
        """Each contender's best time in seconds."""
        ready = {
            n: c
            for n, c in installed(contenders).items()
            if self._in(c.process, _prepare, n, c, cell)
        }
        turns = [
            {n: self._in(c.process, _turn, n) for n, c in ready.items()} for _ in range(rounds)
        ]
        for process in self._pools:
            self._in(process, _forget)
        return {name: float(f"{min(turn[name] for turn in turns):.4g}") for name in ready}

    def close(self) -> None:
        for pool in self._pools.values():
            pool.shutdown()


def installed(contenders: dict[str, Contender]) -> dict[str, Contender]:
    optional = ("torch", "onnxruntime")
    return {
        name: c
        for name, c in contenders.items()
        if c.process not in optional or importlib.util.find_spec(c.process)
    }
