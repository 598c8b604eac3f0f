"""Vector environments that return tensors, and the conventions of batched simulators."""

import functools

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from gymnasium.wrappers.vector import NumpyToTorch
from helpers import ALGORITHMS, LAST, StopAt, fit, mean_return, quiet_fit, small
from lightning import seed_everything
from test_devices import GPU, ON_GPU
from torch.overrides import TorchFunctionMode

from rl_lightning import PPOModule
from rl_lightning.errors import EnvError, OptionError

DEVICES = ["cpu", pytest.param("cuda", marks=ON_GPU)]


def placed(device):
    return GPU if device == "cuda" else {}


class Simulator(VectorEnv):
    """Member `i` sees `(i, its step)`, and ends after `i + 2`: by termination if `i` is odd.

    As real simulators do, it writes into the same tensors at every step.
    """

    def __init__(self, key="final_obs", device="cpu", size=4):
        self.num_envs, self.key, self.metadata = size, key, {}
        self.single_observation_space = spaces.Dict(policy=spaces.Box(0, 99, (2,)))
        self.single_action_space = spaces.Box(-1, 1, (1,))
        self.observation_space = batch_space(self.single_observation_space, size)
        self.action_space = batch_space(self.single_action_space, size)
        self.state = torch.zeros(size, 2, device=device)
        self.state[:, 0] = torch.arange(size)
        self.last, self.rewards = self.state.clone(), self.state[:, 0].clone()

    def reset(self, *, seed=None, options=None):
        self.state[:, 1] = 0
        return {"policy": self.state}, {}

    def step(self, actions):
        assert actions.device == self.state.device
        member, steps = self.state.T
        self.rewards.copy_(steps.add_(1))
        self.last.copy_(self.state)
        ended, is_odd = steps >= member + 2, member % 2 == 1
        steps.mul_(~ended)
        info = {"paid": self.rewards}
        if self.key:
            info |= {self.key: {"policy": self.last}, f"_{self.key}": ended}
        return {"policy": self.state}, self.rewards, ended & is_odd, ended & ~is_odd, info


class LikeIsaacLab(gymnasium.Env):
    is_vector_env = True

    def __init__(self, device):
        self.simulator = Simulator(None, device)
        vars(self).update({k: v for k, v in vars(self.simulator).items() if "space" in k})
        self.num_envs = self.simulator.num_envs

    def reset(self, *, seed=None, options=None):
        return self.simulator.reset()

    def step(self, action):
        return self.simulator.step(action)


CONVENTIONS = {
    "gymnasium": (functools.partial(Simulator, "final_obs"), 1),
    "maniskill": (functools.partial(Simulator, "final_observation"), 1),
    "isaac-lab": (LikeIsaacLab, 0),
}
"""With how far the last observation is from the one before."""


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("convention", CONVENTIONS)
def test_a_rollout_has_every_step_and_each_last_observation(convention, device):
    build, advance = CONVENTIONS[convention]
    rollouts, episodes = [], []

    class Spy(PPOModule):
        def learn(self, rollout):
            rollouts.append(rollout)

        def on_episode_end(self, episode):
            episodes.append(episode)

    options = dict(n_steps=60, total_timesteps=1, eval_freq=0, info_keys={"paid": "sum"})
    quiet_fit(small("ppo", lambda: build(device), cls=Spy, **options), **placed(device))
    (rollout,) = rollouts
    seen = rollout.observations["observation.policy"]
    assert seen.tolist() == [[i, step % (i + 2)] for i in range(4) for step in range(60)]
    member, steps = seen.T
    assert rollout.rewards.equal(steps + 1) and rollout.ends.equal(steps == member + 1)
    assert rollout.terminated.equal(rollout.ends & (member % 2 == 1))
    last = rollout.last_observations["observation.policy"]
    assert last.tolist() == [[i, step + advance] for i, step in seen[rollout.ends].tolist()]
    assert len(episodes) == 30 + 20 + 15 + 12
    for each in episodes:
        assert each.score == each.report["paid"] == each.length * (each.length + 1) / 2


@pytest.mark.parametrize("device", DEVICES)
def test_the_replay_keeps_observations_on_the_device_and_resumes_whole(device):
    def build():
        return small("sac", lambda: Simulator(device=device), frame_stack=2, n_steps=1)

    first = fit(build(), callbacks=[StopAt(300)], **placed(device))
    rows = np.arange(len(first.replay))
    held = first.replay.read(rows, 0.5)
    assert first.replay.filled()[-1].device.type == device
    (member, before), (_, now) = held.observations["observation.policy"].cpu().permute(1, 2, 0)
    assert before.equal((now - 1).clamp(min=0)) and held.rewards.equal(now + 1)
    assert held.next_observations["observation.policy"][:, 1, 1].cpu().equal(now + 1)
    assert (held.discounts == 0).equal((now == member + 1) & (member % 2 == 1))

    second = fit(build(), LAST, max_steps=first.num_updates, **placed(device))
    again = second.replay.read(rows, 0.5).observations["observation.policy"]
    assert again.equal(held.observations["observation.policy"])
    assert fit(build(), LAST, **placed(device)).num_timesteps == 600


@pytest.mark.parametrize("algorithm", ["ppo", "sac"])
def test_the_host_asks_for_nothing_until_all_steps_of_a_round_are_under_way(algorithm):
    events = []

    class Questions(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func.__name__ in ("numpy", "tolist", "item", "cpu", "__bool__", "__array__"):
                events.append("?")
            return func(*args, **(kwargs or {}))

    class Counted(Simulator):
        def step(self, actions):
            events.append("s")
            return super().step(actions)

    options = dict(n_steps=16) if algorithm == "ppo" else dict(train_freq=16)
    module = small(algorithm, Counted, eval_freq=0, total_timesteps=192, frame_stack=2, **options)
    with Questions():
        quiet_fit(module)
    assert "".join(events).replace("?", " ").split() == ["s" * 16] * 3


@pytest.mark.parametrize(
    ("algorithm", "mode", "options"),
    [
        *((each, AutoresetMode.NEXT_STEP, {}) for each in ALGORITHMS),
        ("ppo", AutoresetMode.SAME_STEP, dict(recurrent=True)),
        ("dqn", AutoresetMode.DISABLED, dict(frame_stack=3)),
    ],
)
def test_tensors_teach_what_arrays_do(algorithm, mode, options):
    def arrays():
        task = "Pendulum-v1" if algorithm == "sac" else "CartPole-v1"
        return gymnasium.make_vec(task, 3, "sync", {"autoreset_mode": mode})

    class Tensors(NumpyToTorch):
        def step(self, actions):
            *result, info = self.env.step(actions.numpy())  # It would refuse `final_obs`.
            return *map(torch.tensor, result), info

    own, other = (
        quiet_fit(small(algorithm, env, total_timesteps=700, eval_freq=350, **options))
        for env in (lambda: Tensors(arrays()), arrays)
    )
    assert own.stream.device == torch.device("cpu") and other.stream.device is None
    assert own.progress.episodes == other.progress.episodes > 0
    torch.testing.assert_close(own.state_dict(), other.state_dict(), atol=1e-4, rtol=1e-3)


def test_masks_and_choices_in_tensors_are_read_on_the_host():
    module = small("dqn", lambda: NumpyToTorch(gymnasium.make_vec("Taxi-v4", 3, "sync")))
    assert quiet_fit(module).stream.device is None
    held = module.replay.read(np.arange(len(module.replay)), 1.0)
    assert held.observations["action_mask"].gather(1, held.actions[:, None]).all()


@pytest.mark.parametrize(("place", "words"), [(0, "observation.policy"), (1, "a reward")])
def test_a_bad_value_in_a_tensor_is_traced_to_its_step(place, words):
    class Faulty(Simulator):
        count = 0

        def step(self, actions):
            result, self.count = list(super().step(actions)), self.count + 1
            if self.count == 5:
                spoilt = (result[1] if place else self.state).clone()
                spoilt[2] = torch.nan
                result[place] = spoilt if place else {"policy": spoilt}
            return result

    with pytest.raises(EnvError, match=f"step 5, training environment 2 gave .*{words}"):
        quiet_fit(small("ppo", Faulty))


def test_near_misses_of_a_simulator_are_named():
    class FewLastRows(Simulator):
        def step(self, actions):
            *result, info = super().step(actions)
            ended = info["_final_obs"]
            return *result, {"final_obs": {"policy": self.last[ended]}} if ended.any() else {}

    class Unannounced(LikeIsaacLab):
        is_vector_env = False

    with pytest.raises(EnvError, match=r"step 2, .*final_obs .* 1 rows, for 4"):
        quiet_fit(small("ppo", FewLastRows))
    with pytest.raises(EnvError, match="steps 4 environments at once"):
        small("ppo", lambda: Unannounced("cpu"))
    with pytest.raises(OptionError, match=r"gymnasium\.wrappers\.vector"):
        small("ppo", Simulator, wrappers=[gymnasium.wrappers.ClipAction])


def test_observations_may_be_bfloat16():
    class Brief(Simulator):
        def step(self, actions):
            observations, *rest = super().step(actions)
            return {"policy": observations["policy"].bfloat16()}, *rest

    module = quiet_fit(small("ppo", Brief, total_timesteps=64, n_eval_episodes=4))
    assert module.progress.last_evaluation == (3 + 6 + 10 + 15) / 4


def test_a_rollout_that_resets_left_short_still_fills_its_batches():
    sizes, rollouts = [], []

    class Spy(PPOModule):
        def learn(self, rollout):
            rollouts.append(len(rollout.rewards))
            batches = list(self.dataset.minibatches(torch.arange(rollouts[-1])[None].unbind()))
            sizes.extend(len(rows) for (rows,) in batches)
            assert len(torch.cat([rows for (rows,) in batches]).unique()) == rollouts[-1]

    env = gymnasium.make_vec("CartPole-v1", 8)
    quiet_fit(small("ppo", env, cls=Spy, n_steps=32, batch_size=64, n_epochs=1, eval_freq=0))
    assert max(rollouts) < 256 and sizes == [64] * 4 * len(rollouts)


def test_ppo_learns_torchrls_pendulum():
    pendulums = pytest.importorskip("torchrl_pendulum").Pendulums
    seed_everything(0, verbose=False)
    options = dict(n_steps=25, batch_size=800, n_epochs=8, gamma=0.9, learning_rate=3e-3)
    module = PPOModule(
        lambda: pendulums(128), total_timesteps=100_000, eval_freq=0, compile=False, **options
    )
    assert mean_return(quiet_fit(module).policy, "Pendulum-v1", 10) > -500  # Random play: -1,200.
