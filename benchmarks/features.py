"""Times features one by one, at two sizes ten times apart, beside Stable-Baselines3 or sb3-contrib.

    python benchmarks/features.py [FEATURE ...]

Each side runs on one thread. Training counts from building the model, environments included. A run
of ours that makes a build is run again.
"""

import argparse
import contextlib
import io
import json
import logging
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation
from peers import peer_python


def dict_cartpole() -> gymnasium.Env:
    half = spaces.Box(-math.inf, math.inf, (2,))
    return TransformObservation(
        gymnasium.make("CartPole-v1"),
        lambda state: {"cart": state[:2], "pole": state[2:]},
        spaces.Dict(cart=half, pole=half),
    )


class MaskedTaxi(gymnasium.Wrapper):
    """sb3-contrib asks for masks by this method."""

    def __init__(self) -> None:
        super().__init__(gymnasium.make("Taxi-v4"))

    def action_masks(self) -> Any:
        return self.unwrapped.action_mask(self.unwrapped.s).astype(bool)


class Training(NamedTuple):
    algorithm: str
    steps: int
    shared: dict[str, Any]
    """Options of both sides."""
    own: dict[str, Any] = {}  # noqa: RUF012
    env: Any = "CartPole-v1"
    peer: tuple[str, str, dict[str, Any]] | None = None
    """Its class, policy and networks. By default, the plain algorithm."""


PPO = dict(n_envs=8, n_steps=32, batch_size=128, n_epochs=4)
DQN = dict(n_envs=1, learning_starts=100, train_freq=4, gradient_steps=1, batch_size=32, n_steps=1)
LSTM = {"lstm_hidden_size": 64, "shared_lstm": True, "enable_critic_lstm": False}
PLAIN = dict(eval_freq=0, normalize_observations=False, normalize_rewards=False, layer_norm=False)
NETWORKS = {"PPO": dict(activation="tanh"), "DQN": dict(activation="relu", loss="huber")}
NO_SWITCHES = dict(double=False, dueling=False)

TRAINING = {
    "dict": Training("PPO", 2048, PPO, env=dict_cartpole, peer=("PPO", "MultiInputPolicy", {})),
    "masks": Training("PPO", 2048, PPO, env=MaskedTaxi, peer=("MaskablePPO", "MlpPolicy", {})),
    "recurrent": Training(
        "PPO", 1024, PPO, {"recurrent": True}, peer=("RecurrentPPO", "MlpLstmPolicy", LSTM)
    ),
    "1-env": Training("PPO", 1024, PPO | dict(n_envs=1, n_steps=256)),
    "1024-envs": Training("PPO", 16384, PPO | dict(n_envs=1024, n_steps=16, batch_size=4096)),
    "n-step": Training("DQN", 1500, DQN | {"n_steps": 3}, NO_SWITCHES),
    **{
        switch: Training("DQN", 1500, DQN, NO_SWITCHES | {switch: True})
        for switch in ("double", "dueling", "prioritized", "noisy")
    },
    "distributional": Training(
        "DQN", 1500, DQN, NO_SWITCHES | {"distributional": True},
        peer=("QRDQN", "MlpPolicy", {"n_quantiles": 32}),
    ),
}  # fmt: skip
USING = {"evaluate": 20, "act": 2000, "save": 50_000, "resume": 50_000}
"""Episodes, calls, and transitions in the replay."""
COMMANDS = {"cli": 4096, "two-ranks": 4096, "plot": 10_000}
"""Steps of PPO, and points on each curve. These count the whole process."""


def seconds_of(function: Callable[[], object]) -> float:
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


def seconds_of_python(folder: Path, *arguments: str) -> float:
    command = [sys.executable, *arguments]
    return seconds_of(lambda: subprocess.run(command, cwd=folder, check=True, capture_output=True))


def our_command(feature: str, size: int, folder: Path) -> float:
    if feature == "plot":
        from torch.utils.tensorboard import SummaryWriter

        with SummaryWriter(str(folder / "run"), max_queue=10_000) as writer:
            for step in range(size):
                for tag in ("train/episode_return", "train/loss", "eval/episode_return"):
                    writer.add_scalar(tag, math.sin(step / 100), 100 * step)
        return seconds_of_python(folder, "-m", "rl_lightning", "plot", "run", "--output=plot.png")
    ranks = 2 if feature == "two-ranks" else 1
    options = PPO | PLAIN | NETWORKS["PPO"] | {"total_timesteps": size}
    options |= {name: options[name] // ranks for name in ("n_envs", "batch_size")}
    flags = [f"--model.{name}={value}" for name, value in options.items()]
    fit = ["-m", "rl_lightning", "fit", "--model=PPOModule", f"--trainer.devices={ranks}"]
    return seconds_of_python(folder, *fit, "--trainer.accelerator=cpu", *flags)


def ours(feature: str, scale: int, folder: Path) -> float:
    if feature in COMMANDS:
        return our_command(feature, COMMANDS[feature] * scale, folder)
    from lightning import Trainer

    import rl_lightning

    def trainer(**settings: Any) -> Trainer:
        return Trainer(
            accelerator="cpu", default_root_dir=folder, enable_progress_bar=False, **settings
        )

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    if feature in TRAINING:
        job = TRAINING[feature]
        build = getattr(rl_lightning, f"{job.algorithm}Module")
        options = PLAIN | NETWORKS[job.algorithm] | job.shared | job.own
        options["total_timesteps"] = job.steps * scale
        return seconds_of(lambda: trainer().fit(build(job.env, **options)))

    size = USING[feature] * scale
    if feature == "evaluate":
        model = rl_lightning.PPOModule(
            "Pendulum-v1", n_eval_episodes=size, **PLAIN, **NETWORKS["PPO"]
        )
        return seconds_of(lambda: trainer(logger=False).test(model, verbose=False))
    if feature == "act":
        policy = rl_lightning.PPOModule("CartPole-v1", **PLAIN, **NETWORKS["PPO"]).policy
        observation = policy.spec.observation_space.sample()
        return seconds_of(lambda: [policy.act(observation) for _ in range(size)])
    options = dict.fromkeys(("total_timesteps", "buffer_size", "learning_starts"), size)
    options |= PLAIN | NETWORKS["DQN"] | {"n_envs": 100}
    first = trainer()
    first.fit(rl_lightning.DQNModule(**options))
    path = folder / "lightning_logs/version_0/checkpoints/last.ckpt"
    if feature == "save":
        return seconds_of(lambda: first.save_checkpoint(path, weights_only=False))
    return seconds_of(lambda: trainer().fit(rl_lightning.DQNModule(**options), ckpt_path=path))


def peer(feature: str, scale: int, folder: Path) -> float:
    import sb3_contrib
    import stable_baselines3 as sb3
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    def train(job: Training) -> None:
        name, policy, networks = job.peer or (job.algorithm, "MlpPolicy", {})
        options = dict(job.shared)
        envs = make_vec_env(job.env, options.pop("n_envs"))
        build = getattr(sb3, name, None) or getattr(sb3_contrib, name)
        build(policy, envs, policy_kwargs=dict(networks), **options).learn(job.steps * scale)

    if feature in ("plot", "two-ranks"):
        return math.nan
    if feature in COMMANDS:
        script = (
            "from stable_baselines3 import PPO; "
            "from stable_baselines3.common.env_util import make_vec_env; "
            f"options = {PPO}; envs = make_vec_env('CartPole-v1', options.pop('n_envs')); "
            f"PPO('MlpPolicy', envs, **options).learn({COMMANDS[feature] * scale}).save('model')"
        )
        return seconds_of_python(folder, "-c", script)
    if feature in TRAINING:
        return seconds_of(lambda: train(TRAINING[feature]))

    size = USING[feature] * scale
    if feature == "evaluate":
        model = sb3.PPO("MlpPolicy", "Pendulum-v1")
        return seconds_of(lambda: evaluate_policy(model, make_vec_env("Pendulum-v1", 20), size))
    if feature == "act":
        model = sb3.PPO("MlpPolicy", "CartPole-v1")
        observation = model.observation_space.sample()
        return seconds_of(
            lambda: [model.predict(observation, deterministic=True) for _ in range(size)]
        )
    envs = make_vec_env("CartPole-v1", 100)
    model = sb3.DQN("MlpPolicy", envs, buffer_size=size, learning_starts=size).learn(size)
    saving = seconds_of(
        lambda: (model.save(folder / "model"), model.save_replay_buffer(folder / "replay"))
    )
    if feature == "save":
        return saving
    return seconds_of(
        lambda: sb3.DQN.load(folder / "model", make_vec_env("CartPole-v1", 100)).load_replay_buffer(
            folder / "replay"
        )
    )


def measure(side: str, feature: str, scale: int) -> float:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()) as said:
        seconds = (ours if side == "ours" else peer)(feature, scale, Path(folder))
    return measure(side, feature, scale) if "Compiling" in said.getvalue() else seconds


def cell(theirs: float, own: float) -> str:
    if math.isnan(theirs):
        return f"- / {own:.3g} s"
    return f"{theirs:.3g} / {own:.3g} s ({theirs / own:.1f}x)"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", nargs="*", default=[*TRAINING, *USING, *COMMANDS])
    parser.add_argument("--side", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.side:
        measure(arguments.side, "1-env", 1)  # Each side imports more at its first run.
        for feature in sys.stdin:
            times = [measure(arguments.side, feature.strip(), scale) for scale in (1, 10)]
            print(json.dumps(times), flush=True)
        return

    pipes: Any = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    pipes["env"] = os.environ | {"OMP_NUM_THREADS": "1"}
    with (
        subprocess.Popen([peer_python("sb3"), __file__, "--side=peer"], **pipes) as theirs,
        subprocess.Popen([sys.executable, __file__, "--side=ours"], **pipes) as own,
    ):

        def ask(side: Any, feature: str) -> list[float]:
            print(feature, file=side.stdin, flush=True)
            return json.loads(side.stdout.readline())

        for side in (theirs, own):  # Waits until both have started.
            ask(side, "act")
        print("| Feature | Small: SB3 / ours | Ten times larger: SB3 / ours |\n|---|---|---|")
        for feature in arguments.features:  # In turns, so that a slow minute hits both sides.
            cells = map(cell, ask(theirs, feature), ask(own, feature))
            print(f"| `{feature}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
