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

from rl_lightning.errors import OptionError, require_count
from rl_lightning.user_code import import_module

T = TypeVar("T")

BACKENDS = ("loky", "dask", "ray")
_ONE_RUN = threading.Lock()
"""A run seeds its whole process, so the threads of a cluster's worker must take turns."""


@contextlib.contextmanager
def spread_by(backend: str) -> Iterator[None]:
    """As `joblib.parallel_config`, and connected to the cluster that the environment names."""
    with contextlib.ExitStack() as stack:
        if backend == "dask":
            stack.enter_context(import_module("distributed").Client())
        elif backend == "ray":
            import_module("ray.util.joblib").register_ray()
        stack.enter_context(joblib.parallel_config(backend))
        yield


def count_jobs(jobs: int | None) -> int:
    if jobs is None:
        return int(joblib.effective_n_jobs(-1))
    require_count("jobs", jobs, most=1024)
    return jobs


def as_they_finish(tasks: Sequence[Callable[[], T]], jobs: int, env: Any) -> Iterator[T]:
    """On joblib's present backend. By default, processes share this machine's cores evenly.

    With one job, tasks run in this process. If the user's script registered the id `env`, the
    processes get that registration too.
    """
    if jobs == 1:
        yield from map(_tidily, tasks)
        return
    spec = gymnasium.registry.get(env) if isinstance(env, str) else None
    backend, _ = joblib.parallel.get_active_backend()
    parent = os.getpid() if isinstance(backend, joblib.parallel.LokyBackend) else None
    form = "generator_unordered" if backend.supports_return_generator else "list"
    parallel = joblib.Parallel(jobs, return_as=form, batch_size=1)
    yield from parallel(joblib.delayed(_run)(task, parent, os.getcwd(), spec) for task in tasks)


def _run(task: Callable[[], T], parent: int | None, folder: str, spec: Any) -> T:
    if parent is not None:
        _end_with(parent)
    if not os.path.isdir(folder):
        raise OptionError(f"Every machine must share the folder {folder}, and one lacks it.")
    if spec is not None and not str(spec.entry_point).startswith("ale_py."):
        gymnasium.registry[spec.id] = spec
    with _ONE_RUN, contextlib.chdir(folder):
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
