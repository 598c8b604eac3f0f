"""Builds programs, with their C++ compilers side by side, and caches the builds."""

import contextlib
import hashlib
import io
import os
import subprocess
import sys
import tempfile
import warnings
import zipfile
from collections.abc import Sequence
from pathlib import Path

import filelock
import platformdirs
import torch

from rl_lightning.compiling import inductor, running
from rl_lightning.compiling.programs import Program, Runner, Uncompilable
from rl_lightning.console import say

_LIBRARY, _PARTS = "kernels.so", "parts.pt"
_LONGEST_WAIT = 180


def cache_folder() -> Path:
    return Path(os.environ.get("RL_LIGHTNING_CACHE") or platformdirs.user_cache_dir("rl-lightning"))


def compile_programs(programs: Sequence[Program]) -> list[Runner | Uncompilable]:
    """For each program, its runner, or the reason that it has none."""
    results: dict[int, Runner | Uncompilable] = {}
    with contextlib.ExitStack() as cleanup:
        builds: dict[int, _Build] = {}
        for place, program in enumerate(programs):
            try:
                digest, program = inductor.inspect(program)
                cached = _cache_path(digest)
                if not cached.is_file():
                    _wait_for_turn(cached, cleanup)
                results[place] = _load(cached, program)
                if isinstance(results[place], Uncompilable):  # It is missing or damaged.
                    if not builds:
                        say("Compiling for this network and processor. Later runs reuse the build.")
                    builds[place] = _Build(program, cached, cleanup)
            except Exception as error:  # Users' code can fail to trace in any way, yet run eagerly.
                results[place] = Uncompilable.from_error(error)
        for place, build in builds.items():
            results[place] = build.finish()
    return list(results.values())


def _wait_for_turn(cached: Path, cleanup: contextlib.ExitStack) -> None:
    """Of parallel runs that need one build, the first makes it, if the cache can be locked."""
    with contextlib.suppress(OSError):  # A timeout is one too.
        cached.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        cleanup.enter_context(filelock.FileLock(cached.with_suffix(".lock"), _LONGEST_WAIT))


class _Build:
    """One build, whose compiler is under way."""

    def __init__(self, program: Program, cached: Path, cleanup: contextlib.ExitStack) -> None:
        with warnings.catch_warnings(action="ignore"):  # Inductor uses what torch has deprecated.
            from rl_lightning.compiling import lowering  # It takes a second, and some memory.

        self._cached, self._program = cached, program
        self._parts = lowering.lower(program)._asdict()
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="rl-lightning-")))
        (source := folder / "kernels.cpp").write_text(self._parts.pop("cpp"))
        command, self._library = lowering.compiler_command(source)
        self._process = cleanup.enter_context(
            subprocess.Popen(
                command,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                start_new_session=True,  # A build that Ctrl-C broke would change the run's path.
            )
        )
        cleanup.callback(self._process.kill)

    def finish(self) -> Runner | Uncompilable:
        errors, _ = self._process.communicate()
        if self._process.returncode:
            lines = [line for line in errors.splitlines() if "error" in line.lower()]
            detail = lines[-1][:200] if lines else f"exit status {self._process.returncode}"
            return Uncompilable(f"the build failed ({detail})")
        with zipfile.ZipFile(package := io.BytesIO(), "w") as archive:
            archive.write(self._library, _LIBRARY)
            with archive.open(_PARTS, "w") as entry:
                torch.save(self._parts, entry)
        # Parallel runs may all publish the same build. An unwritable cache only costs time.
        with contextlib.suppress(OSError):
            self._cached.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._cached.parent) as staging:
                (whole := Path(staging, "build")).write_bytes(package.getvalue())
                whole.replace(self._cached)
        return _load(package, self._program)


def _load(package: Path | io.BytesIO, program: Program) -> Runner | Uncompilable:
    """Unpacking checks the sums, so a damaged build never runs."""
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            with zipfile.ZipFile(package) as archive:
                archive.extractall(folder, [_LIBRARY, _PARTS])
            parts = torch.load(Path(folder, _PARTS), weights_only=True)
            return running.load(Path(folder, _LIBRARY), parts, program)
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0][:200]
        return Uncompilable(f"the build does not load ({first_line})")


def _cache_path(digest: str) -> Path:
    machine = (torch.__version__, sys.platform, sorted(torch.cpu.get_capabilities().items()))
    key = repr((digest, machine, torch.get_num_threads()))
    return cache_folder() / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.zip"
