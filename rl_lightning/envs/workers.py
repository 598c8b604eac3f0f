"""Environments that step in worker processes, for simulators slow enough to repay the messages."""

import contextlib
import os
import pickle
import queue
import random
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import cloudpickle
import numpy as np

from rl_lightning.envs.batch import Ending, EnvBatch, Members, Outcome, Snapshot
from rl_lightning.envs.contract import BadOutput
from rl_lightning.envs.info import Report
from rl_lightning.envs.layers import Call
from rl_lightning.envs.layout import Arrays
from rl_lightning.errors import EnvError, OptionError, RLLightningError

# Not `multiprocessing`, which would run the user's script again in every worker.
_LAUNCH = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
_CLOSE_SECONDS = 5


class WorkerCrash(RuntimeError):
    """The user's environment raised in a worker. The message holds the traceback."""


class WorkerEnvs(EnvBatch):
    """`size` environments, shared evenly among worker processes that `build` their range."""

    def __init__(self, build: Callable[[range], EnvBatch], size: int, n_workers: int) -> None:
        self.size = size
        builder = _pickled(build, "The environment, its wrappers or env_kwargs")
        shares = np.array_split(np.arange(size), min(n_workers, size))
        self._workers = [_Worker(range(share[0], share[-1] + 1)) for share in shares]
        # The workers' global generators follow from ours, which must not move.
        seeds = np.random.RandomState()
        seeds.set_state(np.random.get_state())
        try:
            self._ask({w: (builder, w.indices, seeds.randint(2**31)) for w in self._workers})
        except BaseException:
            self.close()
            raise

    def reset(self, indices: Sequence[int], seeds: Sequence[int | None]) -> Arrays:
        requests = {}
        for worker in self._workers:
            own = [place for place, index in enumerate(indices) if index in worker.indices]
            if own:
                local = [indices[place] - worker.indices.start for place in own]
                requests[worker] = "reset", local, [seeds[place] for place in own]
        return _concatenate(self._ask(requests))

    def step(self, actions: np.ndarray, active: Members) -> Outcome:
        outcomes: list[Outcome] = self._ask(
            {w: ("step", actions[w.indices], w.own(active)) for w in self._workers}
        )
        lives_lost = []
        endings: dict[int, Ending] = {}
        for worker, outcome in zip(self._workers, outcomes, strict=True):
            endings |= {worker.indices[index]: ending for index, ending in outcome.endings.items()}
            lives_lost += [worker.indices[index] for index in outcome.lives_lost]
        observations = _concatenate([outcome.observations for outcome in outcomes])
        rewards = np.concatenate([outcome.rewards for outcome in outcomes])
        return Outcome(observations, rewards, endings, active, lives_lost)

    def apply(self, call: Call, indices: Sequence[int]) -> list[Any]:
        def request(worker: _Worker) -> tuple[Any, ...]:
            values = call.values and list(map(call.value_for, worker.indices))
            own = _pickled(call._replace(values=values), f"The values for {call.name}")
            return "apply", _Unpickled(own), worker.own(indices)

        return self._gather(request)

    def reports(self) -> list[Report]:
        return self._gather(lambda _: ("reports",))

    def snapshots(self, with_attributes: bool = True) -> list[Snapshot]:
        return self._gather(lambda _: ("snapshots", with_attributes))

    def restore(self, snapshots: Sequence[Snapshot], moment: str) -> None:
        self._ask(
            {w: ("restore", [snapshots[i] for i in w.indices], moment) for w in self._workers}
        )

    def close(self) -> None:
        for worker in self._workers:
            worker.hang_up()
        for worker in self._workers:
            worker.wait()

    def _gather(self, request: Callable[["_Worker"], tuple[Any, ...]]) -> list[Any]:
        replies = self._ask({worker: request(worker) for worker in self._workers})
        return [item for reply in replies for item in reply]

    def _ask(self, requests: Mapping["_Worker", tuple[Any, ...]]) -> list[Any]:
        """All replies are read before any raises, since the caller may catch it and go on."""
        for worker, request in requests.items():
            worker.send(*request)
        replies = [worker.receive() for worker in requests]
        for reply in replies:
            if isinstance(reply, Exception):
                raise reply
        return replies


def _pickled(value: Any, what: str) -> bytes:
    try:
        return cloudpickle.dumps(value)
    except Exception as error:
        raise OptionError(
            f"{what} cannot be sent between processes ({error}). Build such things inside the "
            "environment, or set n_workers to 0."
        ) from None


class _Unpickled:
    """Arrives as the value that it holds the pickle of."""

    def __init__(self, data: bytes) -> None:
        self._data = data

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._data,)


class _Worker:
    def __init__(self, indices: range) -> None:
        self.indices = indices
        self._process: subprocess.Popen[bytes] = subprocess.Popen(
            [sys.executable, "-c", _LAUNCH, *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is for the trainer, which still needs its workers.
        )
        assert self._process.stdin and self._process.stdout
        self._requests, self._replies = self._process.stdin, self._process.stdout

    def own(self, indices: Members) -> list[int]:
        return [index - self.indices.start for index in indices if index in self.indices]

    def send(self, *message: Any) -> None:
        with contextlib.suppress(BrokenPipeError):  # `receive` reports a dead worker.
            pickle.dump(message, self._requests)
            self._requests.flush()

    def receive(self) -> Any:
        try:
            reply = pickle.load(self._replies)
        except (EOFError, pickle.UnpicklingError):
            raise EnvError(
                f"The worker for environments {self.indices[0]} to {self.indices[-1]} died with "
                f"exit status {self._process.wait()}. Use n_workers=0 to debug the environment."
            ) from None
        if isinstance(reply, BadOutput):
            return BadOutput(self.indices[reply.index], reply.problem)
        return reply

    def hang_up(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            self._requests.close()

    def wait(self) -> None:
        self._replies.close()
        self._process.wait()


def _concatenate(parts: Sequence[Arrays]) -> Arrays:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def serve() -> None:
    """A worker's whole life: answer requests until the trainer hangs up or dies."""
    # A scheduler signals every process of a job, but the trainer has a block to finish.
    signal.signal(signal.SIGTERM, lambda *_: None)
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What environments print must stay out of the replies.
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_read_requests, args=(requests,), daemon=True).start()

    envs = None
    with contextlib.suppress(BrokenPipeError), replies:
        while request := requests.get():
            reply: Any = None
            try:
                if envs is None:
                    build, indices, seed = request
                    random.seed(seed)
                    np.random.seed(seed)
                    envs = pickle.loads(build)(indices)
                else:
                    method, *arguments = request
                    reply = getattr(envs, method)(*arguments)
                    if method == "apply":
                        reply = _Unpickled(_pickled(reply, "The answer"))
            except RLLightningError as error:
                reply = error
            except Exception:
                reply = WorkerCrash(f"An environment raised in a worker:\n{traceback.format_exc()}")
            pickle.dump(reply, replies)
            replies.flush()
    if envs is not None:
        envs.close()


def _read_requests(requests: queue.SimpleQueue[Any]) -> None:
    """Runs beside the environments, so that the worker ends even if one of them is stuck."""
    with contextlib.suppress(EOFError, pickle.UnpicklingError), os.fdopen(os.dup(0), "rb") as pipe:
        while True:
            requests.put(pickle.load(pipe))
    requests.put(None)
    threading.Event().wait(_CLOSE_SECONDS)
    os._exit(1)
