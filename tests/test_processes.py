"""Real processes and real signals: stopping, killing, workers and ranks."""

import contextlib
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from helpers import (
    COMMAND,
    LAST,
    RUN,
    assert_same,
    assert_same_run,
    cli,
    curves,
    learning_curves,
    quiet_fit,
    run_command,
    saved,
    small,
    small_flags,
)

from rl_lightning.envs.workers import WorkerCrash
from rl_lightning.errors import EnvError

TWO_RANKS = ["--trainer.strategy=ddp", "--trainer.devices=2"]
UNBROKEN = "--trainer.default_root_dir=unbroken"


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def has_ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@contextlib.contextmanager
def running(*words):
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    with subprocess.Popen(list(map(str, words)), **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def gated(algorithm):
    """Flags for a run that waits at its step 150 for as long as the file `gate` exists."""
    return [*small_flags(algorithm, env="toy_envs:Gated"), "--seed_everything=0", "--trust"]


def interrupt(number, *flags):
    Path("gate").touch()
    with running(*COMMAND, "fit", *flags) as process:
        wait_until(Path("waiting").exists)
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(number)
        Path("gate").unlink()
        printed = process.communicate(timeout=120)[0]
    wait_until(lambda: all(map(has_ended, children)))
    return process.returncode, printed


@pytest.mark.parametrize(
    ("algorithm", "number", "more"),
    [
        ("dqn", signal.SIGINT, []),
        ("ppo", signal.SIGTERM, ["--model.n_workers=2"]),
    ],
)
def test_a_signal_saves_and_the_printed_command_resumes(algorithm, number, more):
    cli("fit", *gated(algorithm), UNBROKEN)
    status, printed = interrupt(number, *gated(algorithm), *more)
    assert status == 128 + number
    assert "Traceback" not in printed
    assert 150 < saved()["rl_lightning"]["progress"]["timesteps"] < 600
    (line,) = (line for line in printed.splitlines() if "Resume:" in line)
    cli(*line.split()[4:])
    assert_same_run(RUN, "unbroken" / RUN)


def test_a_second_ctrl_c_quits_at_once():
    Path("gate").touch()
    with running(*COMMAND, "fit", *gated("ppo")) as process:
        wait_until(Path("waiting").exists)
        process.send_signal(signal.SIGINT)
        wait_until(lambda: "Ctrl-C again" in process.stdout.readline())
        process.send_signal(signal.SIGINT)
        assert process.wait(timeout=60) != 0


def test_kill_9_at_random_moments_loses_nothing():
    script = Path(__file__).parent.parent / "benchmarks/kill_and_resume.py"
    subprocess.run([sys.executable, script, "--kills=2", "--steps=4000"], check=True)


def test_a_job_that_slurm_requeues_resumes_exactly_in_its_folder(monkeypatch):
    flags = gated("dqn")
    cli("fit", *flags, UNBROKEN)
    Path("scontrol").write_text("#!/bin/sh\nkill -9 $PPID\n")
    Path("scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()), prepend=":")
    for name, value in {
        "NTASKS": "1",
        "JOB_ID": "7",
        "PROCID": "0",
        "LOCALID": "0",
        "NODEID": "0",
    }.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    Path("gate").touch()
    with running(*COMMAND, "fit", *flags) as process:
        wait_until(Path("waiting").exists)
        process.send_signal(signal.SIGUSR1)
        Path("gate").unlink()
        assert process.wait(60) == -signal.SIGKILL
    assert 0 < saved("hpc_ckpt_1.ckpt")["rl_lightning"]["progress"]["timesteps"] < 600
    requeued = run_command("fit", *flags)
    assert "Resuming" in requeued.stdout, requeued.stderr
    (folder,) = RUN.parent.iterdir()
    assert_same_run(folder, "unbroken" / RUN)


def test_no_worker_outlives_a_killed_run_even_when_stuck():
    flags = small_flags(
        "ppo", env="toy_envs:Faulty", env_kwargs="{fault: hang, at: 100}", n_workers=2
    )
    with running(*COMMAND, "fit", *flags) as process:
        wait_until(Path("hanging").exists)
        workers = psutil.Process(process.pid).children()
    assert len(workers) == 2
    wait_until(lambda: all(map(has_ended, workers)))


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        ("raise", WorkerCrash, r"(?s)toy_envs\.py.*the simulator broke"),
        ("exit", EnvError, "died with exit status 3"),
        ("shape", EnvError, r"step 7, training environment 0 gave an observation of shape \(1,\)"),
    ],
)
def test_a_failure_in_a_worker_reaches_the_user(fault, error, message):
    before = psutil.Process().children()
    with pytest.raises(error, match=message):
        quiet_fit(small("ppo", "toy_envs:Faulty", env_kwargs={"fault": fault}, n_workers=2))
    assert psutil.Process().children() == before


def test_two_ranks_stop_on_a_signal_and_resume_exactly():
    flags = [*gated("sac"), *TWO_RANKS, "--model.total_timesteps=800"]
    flags += ["--model.wrappers=toy_envs:Lever", "--model.demonstrations=toy_envs:lean"]
    flags += ["--model.cloning_steps=5", "--model.demonstration_episodes=1"]
    flags += ["--model.normalize_observations=true", "--model.normalize_rewards=true"]
    whole = run_command("fit", *flags, UNBROKEN)
    assert whole.returncode == 0, whole.stderr
    assert "Warning" not in whole.stderr
    assert whole.stdout.count("Finished after") == 1
    status, printed = interrupt(signal.SIGTERM, *flags)
    assert status == 143, printed
    with pytest.raises(SystemExit, match=r"written by 2 rank\(s\)"):
        cli("fit", "--ckpt_path", LAST, "--trust", "--trainer.strategy=auto", "--trainer.devices=1")
    assert run_command("fit", "--ckpt_path", LAST, "--trust").returncode == 0
    assert_same_run(RUN, "unbroken" / RUN)


@pytest.mark.parametrize("fault", ["exit on rank 1", "raise on rank 0"])
def test_a_rank_that_dies_ends_the_job(fault):
    flags = small_flags("ppo", env="toy_envs:Faulty", env_kwargs=f"{{fault: {fault}, at: 50}}")
    # This returns only once every process that holds the output's pipe has ended.
    assert run_command("fit", *flags, *TWO_RANKS).returncode != 0


def test_two_torchrun_nodes_share_everything_but_their_experience():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    launch += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    script, said = Path(__file__).with_name("on_two_ranks.py"), ""
    with (
        running(*launch, "--node-rank=0", script) as first,
        running(*launch, "--node-rank=1", script) as second,
    ):
        for process in (first, second):
            printed = process.communicate(timeout=240)[0]
            assert process.returncode == 0, printed
            said += printed

    ranks = [saved(f"rank{rank}.pt") for rank in (0, 1)]
    assert "with compiled acting and updates" in said
    for path in ("eager", "compiled"):
        own, stock = (ranks[0][name]["shared"]["weights"] for name in (path, "stock"))
        torch.testing.assert_close(own, stock, atol=1e-4, rtol=1e-4)
    for name, result in ranks[0].items():
        assert_same(result["shared"], ranks[1][name]["shared"], name)
        assert not set(result["seeds"]) & set(ranks[1][name]["seeds"])
    progress = {name: result["shared"]["progress"] for name, result in ranks[0].items()}
    # Each update has three episodes of 3 steps, and three of 7.
    assert (progress["reinforce"]["timesteps"], progress["reinforce"]["updates"]) == (600, 20)
    assert {value for _, value in curves("reinforce" / RUN)["train/episode_length"]} == {5}
    assert learning_curves() == learning_curves("reinforce" / RUN)  # Resumed, and unbroken.
    assert progress["veto"]["updates"] == 0
    assert progress["threshold"]["last_evaluation"] == 5  # Rank 1 alone scores above 6.
    assert progress["threshold"]["timesteps"] >= 600
    assert progress["solved"]["timesteps"] == progress["solved"]["evaluated_at"] < 300
    assert progress["one stops"]["timesteps"] == 64
    assert ranks[0]["gradient"]["shared"]["first moment"].item() == pytest.approx(0.1 * 1.5)
