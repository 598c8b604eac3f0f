import collections
import subprocess
import sys
import zipfile
from pathlib import Path

import gymnasium
import numpy as np
import torch
from lightning import Callback, Trainer, seed_everything
from lightning.pytorch.callbacks import LambdaCallback
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from rl_lightning import DQNModule, PPOModule, REINFORCEModule, SACModule, Transitions
from rl_lightning.algorithms.dqn import DQNBatch
from rl_lightning.cli.main import main
from rl_lightning.envs.masks import read_mask
from rl_lightning.experience.actor import Actor
from rl_lightning.experience.batches import map_columns

RUN = Path("lightning_logs/version_0")
LAST = RUN / "checkpoints/last.ckpt"
BEST = RUN / "checkpoints/best.ckpt"
COMMAND = [sys.executable, "-m", "rl_lightning"]

# Small settings with which every part of each algorithm is busy within a few hundred steps. The
# networks and targets are plain, so that tests can do their arithmetic.
SMALL = {
    "dqn": (
        DQNModule,
        dict(n_envs=2, learning_starts=40, batch_size=16, buffer_size=150, train_freq=3,
             target_update_interval=50, exploration_fraction=0.8,
             learning_rate=1e-3, loss="huber", double=False, n_steps=1, layer_norm=False,
             normalize_observations=False, normalize_rewards=False),
    ),
    "ppo": (
        PPOModule,
        dict(n_envs=2, n_steps=16, batch_size=16, n_epochs=2, learning_rate=3e-4, ent_coef=0.0,
             gae_lambda=0.95, activation="tanh", layer_norm=False),
    ),
    "reinforce": (REINFORCEModule, dict(n_envs=2, episodes_per_update=3)),
    "sac": (
        SACModule,
        dict(n_envs=2, learning_starts=40, batch_size=16, buffer_size=150, train_freq=3,
             gradient_steps=1),
    ),
}  # fmt: skip
ALGORITHMS = list(SMALL)
DISCRETE = ALGORITHMS[:3]
"""Those that take discrete actions."""
SWITCHES = dict(
    double=True, dueling=True, prioritized=True, n_steps=3, noisy=True, distributional=True
)


def small(algorithm, env=None, *, seed=0, cls=None, **options):
    default_class, settings = SMALL[algorithm]
    shared = dict(total_timesteps=600, net_arch=[16], eval_freq=200, n_eval_episodes=2, log_freq=50)
    seed_everything(seed, verbose=False)
    env = {"sac": "Pendulum-v1"}.get(algorithm, "CartPole-v1") if env is None else env
    return (cls or default_class)(env, **{**shared, **settings, "compile": False, **options})


def learner(algorithm, env, **options):
    """Enough to learn a task such as `Lamp`, with the default normalisers."""
    settings = dict(total_timesteps=800, eval_freq=800, learning_rate=0.02, n_eval_episodes=5)
    settings |= dict(normalize_observations=True, normalize_rewards=True, gamma=0.5)
    return small(algorithm, env, **settings | options)


def small_flags(algorithm, **options):
    """The flags with which the command line builds what `small` does."""
    module = small(algorithm)
    defaults = module.options_class.parse({}).to_data()
    chosen = {name: value for name, value in module.hparams.items() if value != defaults[name]}
    flags = [f"--model.{name}={value}" for name, value in {**chosen, **options}.items()]
    return [f"--model={type(module).__name__}", *flags]


def trainer(**arguments):
    return Trainer(**{"accelerator": "cpu", "enable_progress_bar": False, **arguments})


def fit(module, ckpt_path=None, **arguments):
    trainer(**arguments).fit(module, ckpt_path=ckpt_path)
    return module


def quiet_fit(module, **arguments):
    return fit(module, logger=False, enable_checkpointing=False, **arguments)


def score_of(module, **arguments):
    """The mean return that `test` finds."""
    (figures,) = trainer(logger=False, **arguments).test(module, verbose=False)
    return figures["test/episode_return"]


def cli(*arguments):
    """The command line, in this process."""
    main([str(argument) for argument in arguments])


def run_command(*arguments, **options):
    words = [*COMMAND, *map(str, arguments)]
    return subprocess.run(words, capture_output=True, text=True, timeout=240, **options)


def saved(path=LAST):
    return torch.load(path, weights_only=True)


def assert_same(first, second, where="value"):
    """Equal to the last bit, through any nesting."""
    if isinstance(first, dict):
        assert first.keys() == second.keys(), where
        for key in first:
            assert_same(first[key], second[key], f"{where}[{key!r}]")
    elif isinstance(first, list | tuple):
        assert len(first) == len(second), where
        for index, pair in enumerate(zip(first, second, strict=True)):
            assert_same(*pair, f"{where}[{index}]")
    elif isinstance(first, torch.Tensor | np.ndarray):
        assert np.array_equal(first, second), where
    else:
        assert first == second, where


def values_of(tag, folder=RUN):
    return {value for _, value in curves(folder)[tag]}


def curves(folder=RUN):
    """Every point in the event files, by tag, with none of TensorBoard's own tidying."""
    points = collections.defaultdict(list)
    for path in sorted(Path(folder).glob("events.*"), key=lambda path: path.stat().st_ctime_ns):
        for event in LegacyEventFileLoader(str(path)).Load():
            for value in event.summary.value:
                if value.HasField("simple_value"):
                    points[value.tag].append((event.step, value.simple_value))
    return {tag: sorted(each) for tag, each in points.items()}


def learning_curves(folder=RUN):
    return {tag: points for tag, points in curves(folder).items() if not tag.startswith("time/")}


def mean_return(policy, env, episodes=20):
    """Scored with `policy.act`, apart from our own evaluation."""
    env = gymnasium.make(env) if isinstance(env, str) else env
    total = 0.0
    for episode in range(episodes):
        observation, info = env.reset(seed=10_000 + episode)
        policy.reset()
        done = False
        while not done:
            action = policy.act(observation, action_mask=read_mask(env, info))
            assert env.action_space.contains(action)
            observation, reward, terminated, truncated, info = env.step(action)
            total += reward
            done = terminated or truncated
    return total / episodes


def constant(network, *values):
    """Makes a network give `values` for any input."""
    last = getattr(network, "layers", network)[-1]
    with torch.no_grad():
        last.weight.zero_()
        last.bias.copy_(torch.tensor(values))


def blank_transitions(policy, rows):
    inputs = policy.layout.blank_inputs(rows)
    actions = Actor(policy, rows)(inputs, 0.0)[0]
    rewards, flags = np.zeros(rows, np.float32), np.ones(rows, bool)
    blank = Transitions(inputs, actions, rewards, flags, flags, inputs, np.empty((rows, 0)))
    return map_columns(torch.tensor, blank)


def dqn_batch(module, rewards, discount=1.0, **extras):
    """Rows that each take action 0."""
    blank = blank_transitions(module.policy, len(rewards))
    return DQNBatch(
        blank.observations,
        torch.zeros_like(blank.actions),
        torch.tensor(rewards),
        blank.last_observations,
        torch.full((len(rewards),), discount),
        extras,
    )


def after_blocks(function):
    """A callback that hands the module to `function`."""
    return LambdaCallback(on_train_batch_end=lambda _, module, *__: function(module))


class StopAt(Callback):
    def __init__(self, timesteps):
        self.timesteps = timesteps

    def on_train_batch_end(self, trainer, module, *_):
        trainer.should_stop |= module.num_timesteps >= self.timesteps


def assert_same_run(folder, reference, with_curves=True):
    """Weights, optimiser, replay, random streams, environments, the best policy and the curves."""
    own, other = (essence(Path(each) / "checkpoints/last.ckpt") for each in (folder, reference))
    assert_same(own, other)
    best, other_best = (saved(Path(each) / "checkpoints/best.ckpt") for each in (folder, reference))
    assert_same(best["state_dict"], other_best["state_dict"])
    if with_curves:
        assert learning_curves(folder) == learning_curves(reference)


def essence(path):
    checkpoint = saved(path)
    with zipfile.ZipFile(path) as archive:
        replay = {name: archive.read(name) for name in archive.namelist() if "attachments" in name}
    for rank in checkpoint["rl_lightning"]["resume"]["ranks"]:
        for snapshot in rank["stream"]["collector"]["snapshots"]:
            snapshot.pop("attributes", None)  # Such as a count of steps, which nothing restores.
    return {
        "replay": replay,
        **{key: checkpoint[key] for key in ("state_dict", "optimizer_states", "global_step")},
        **{key: checkpoint["rl_lightning"][key] for key in ("progress", "resume")},
    }
