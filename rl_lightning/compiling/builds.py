"""Builds programs ahead of time, side by side in their own processes, and caches the builds."""

import contextlib
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

import filelock
import platformdirs
import torch

from rl_lightning.compiling import inductor
from rl_lightning.compiling.programs import Program, Runner, Uncompilable
from rl_lightning.console import say

# A build is short and makes millions of objects, so collecting garbage would only slow it.
_LAUNCH = (
    "import gc, sys; gc.disable(); sys.path[:] = sys.argv[3:]; "
    f"from {inductor.__name__} import build; build(*sys.argv[1:3])"
)
_LONGEST_WAIT = 180


def cache_folder() -> Path:
    return Path(os.environ.get("RL_LIGHTNING_CACHE") or platformdirs.user_cache_dir("rl-lightning"))


def compile_programs(programs: Sequence[Program]) -> list[Runner | Uncompilable]:
    """For each program, its runner, or the reason that it has none."""
    results: dict[int, Runner | Uncompilable] = {}
    with contextlib.ExitStack() as cleanup:
        builds = {}
        for place, program in enumerate(programs):
            try:
                digest, program = inductor.inspect(program)
                cached = _cache_path(digest)
                if not cached.is_file():
                    _wait_for_turn(cached, cleanup)
                results[place] = _load(cached, program.state)
                if isinstance(results[place], Uncompilable):  # It is missing or damaged.
                    builds[place] = _Build(program, cached, cleanup)
            except Exception as error:  # Users' code can fail to trace in any way, yet run eagerly.
                results[place] = Uncompilable.from_error(error)
        if builds:
            say("Compiling for this network and processor. Later runs reuse the build.")
        for place, build in builds.items():
            results[place] = build.finish()
    return list(results.values())


def _wait_for_turn(cached: Path, cleanup: contextlib.ExitStack) -> None:
    """Of parallel runs that need one build, the first makes it, if the cache can be locked."""
    with contextlib.suppress(OSError):  # A timeout is one too.
        cached.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        cleanup.enter_context(filelock.FileLock(cached.with_suffix(".lock"), _LONGEST_WAIT))


class _Build:
    """One build under way. Its own process keeps the compiler's memory and noise out of ours."""

    def __init__(self, program: Program, cached: Path, cleanup: contextlib.ExitStack) -> None:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="rl-lightning-")))
        self._cached, self._state = cached, program.state
        self._package = folder / "package.pt2"
        exported = folder / "exported.pt2"
        self._process = cleanup.enter_context(
            subprocess.Popen(
                [sys.executable, "-c", _LAUNCH, exported, self._package, *sys.path],
                env=os.environ
                | {"TORCHINDUCTOR_CACHE_DIR": str(folder), "AOT_INDUCTOR_ENABLE_LINE_TABLES": "0"},
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                text=True,
                start_new_session=True,  # A build that Ctrl-C broke would change the run's path.
            )
        )
        cleanup.callback(self._process.kill)
        inductor.export(program, exported)
        assert self._process.stdin
        self._process.stdin.close()

    def finish(self) -> Runner | Uncompilable:
        assert self._process.stderr
        errors = self._process.stderr.read()
        if self._process.wait():
            lines = [line for line in errors.splitlines() if "error" in line.lower()]
            detail = lines[-1][:200] if lines else f"exit status {self._process.returncode}"
            return Uncompilable(f"the build failed ({detail})")
        # Parallel runs may all publish the same build. An unwritable cache only costs time.
        with contextlib.suppress(OSError):
            self._cached.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._cached.parent) as staging:
                os.replace(shutil.copy(self._package, staging), self._cached)
        return _load(self._package, self._state)


def _load(package: Path, state: list[torch.Tensor]) -> Runner | Uncompilable:
    try:
        with zipfile.ZipFile(package) as archive:  # The loader itself skips the checksums.
            if archive.testzip() is not None:
                return Uncompilable("the build is damaged")
        return inductor.load(package, state)
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0][:200]
        return Uncompilable(f"the build does not load ({first_line})")


def _cache_path(digest: str) -> Path:
    machine = (torch.__version__, sys.platform, sorted(torch.cpu.get_capabilities().items()))
    key = repr((digest, machine))
    return cache_folder() / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.pt2"
