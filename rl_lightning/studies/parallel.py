"""Runs side by side, in processes that pay for importing torch once and end with their parent."""

import contextlib
import functools
import gc
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import gymnasium
import joblib

from rl_lightning.errors import require_count

T = TypeVar("T")


def count_jobs(jobs: int | None) -> int:
    if jobs is None:
        return int(joblib.cpu_count())
    require_count("jobs", jobs, most=1024)
    return jobs


def as_they_finish(tasks: Sequence[Callable[[], T]], jobs: int, env: Any) -> Iterator[T]:
    """The processes share the cores evenly. With one job, tasks run in this process.

    If the user's script registered the id `env`, the processes get that registration too.
    """
    if jobs == 1:
        yield from map(_tidily, tasks)
        return
    spec = gymnasium.registry.get(env) if isinstance(env, str) else None
    parallel = joblib.Parallel(jobs, "loky", return_as="generator_unordered", batch_size=1)
    yield from parallel(
        joblib.delayed(_run)(task, os.getpid(), os.getcwd(), spec) for task in tasks
    )


def _run(task: Callable[[], T], parent: int, folder: str, spec: Any) -> T:
    _end_with(parent)
    if spec is not None and not str(spec.entry_point).startswith("ale_py."):
        gymnasium.registry[spec.id] = spec
    with contextlib.chdir(folder):
        return _tidily(task)


def _tidily(task: Callable[[], T]) -> T:
    """A Trainer and its module refer to each other, so a replay would outlive its run."""
    began = time.monotonic()
    result = task()
    if time.monotonic() - began > 1:  # A briefer run leaves too little to repay a collection.
        gc.collect()
    return result


@functools.cache
def _end_with(parent: int) -> None:
    """After a `kill -9`, orphans would train on, and hold the runs that a restart needs."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    if os.getpid() != parent:
        if hasattr(os, "setsid"):
            os.setsid()  # Ctrl-C is for the parent, which then ends its workers.
        threading.Thread(target=watch, daemon=True).start()
