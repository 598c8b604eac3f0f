"""Starting from a controller or a Minari dataset."""

import warnings

import gymnasium
import minari
import numpy as np
import pytest
import torch
from controllers import mountain_car
from gymnasium import spaces
from helpers import (
    ALGORITHMS,
    BEST,
    DISCRETE,
    LAST,
    RUN,
    StopAt,
    assert_same,
    assert_same_run,
    cli,
    curves,
    fit,
    mean_return,
    quiet_fit,
    saved,
    small,
    small_flags,
)
from lightning.pytorch.callbacks import LambdaCallback
from minari.data_collector import EpisodeBuffer
from td3 import TD3Module
from toy_envs import Console, Counter, Lamp, Masked, Recall

from rl_lightning import PPOModule, load_policy
from rl_lightning.errors import CheckpointError, EnvError, OptionError

QUICK = dict(cloning_steps=200, demonstration_episodes=10, total_timesteps=1, eval_freq=0)


def balance(observation):
    return int(observation[2] + observation[3] > 0)


def brake(observation):
    return np.clip(-observation[2:], -2, 2)


def controller_of(algorithm):
    return brake if algorithm == "sac" else balance


def cloned(module):
    """Stops before any step of its own."""
    stop = LambdaCallback(on_train_start=lambda trainer, _: setattr(trainer, "should_stop", True))
    return quiet_fit(module, callbacks=[stop], max_epochs=0).policy


@pytest.fixture
def record(tmp_path, monkeypatch):
    """Writes a dataset of a controller's episodes, after `change` has had each."""
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))

    def record(env, controller, change=dict, count=10):
        episodes = []
        for seed in range(count):
            (observation, info), rows, is_over = env.reset(seed=seed), [], False
            observations, infos = [observation], [info]
            while not is_over:
                action = controller(observation, *info.values())
                observation, *outcome, info = env.step(action)
                rows.append((action, *outcome))
                observations.append(observation)
                infos.append(info)
                is_over = any(outcome[1:])
            names = "actions", "rewards", "terminations", "truncations"
            episode = dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))
            episode["observations"] = np.array(observations)
            episode["infos"] = {key: np.array([each[key] for each in infos]) for key in infos[0]}
            episodes.append(EpisodeBuffer(**change(episode)))
        own = dict(observation_space=env.observation_space, action_space=env.action_space)
        with warnings.catch_warnings(action="ignore"):  # It asks for an author, and so on.
            return minari.create_dataset_from_buffers("own/logs-v0", episodes, **own)

    return record


@pytest.mark.parametrize("algorithm", DISCRETE)
def test_the_clone_acts_like_the_controller_and_knows_its_worth(algorithm):
    options = dict(normalize_rewards=True, gamma=0.5)
    policy = cloned(
        small(algorithm, Lamp, demonstrations=lambda lit: int(lit[0]), **QUICK, **options)
    )
    assert [policy.act([lit]) for lit in (0, 1)] == [0, 1]
    assert policy.value([1]) == pytest.approx((1.875 + 1.75 + 1.5 + 1) / 4, abs=0.15)


@pytest.mark.parametrize("algorithm", ["ppo", "sac", "td3"])
def test_amounts_are_cloned_in_the_units_of_the_environment(algorithm):
    options = QUICK | dict(demonstrations=lambda seen: 1.5 * seen[:1], cloning_steps=400)
    module = (
        TD3Module("Pendulum-v1", **options)
        if algorithm == "td3"
        else small(algorithm, "Pendulum-v1", **options)
    )
    policy = cloned(module)
    assert policy.act([-0.6, 0.8, 0.0]) == pytest.approx(-0.9, abs=0.2)
    assert policy.act([0.6, 0.8, 0.0]) == pytest.approx(0.9, abs=0.2)


def test_a_time_limit_does_not_lower_the_cloned_values():
    options = dict(env_kwargs=dict(length=3, ending="truncated"), gamma=0.8, cloning_steps=1000)

    def constant(**own):
        return gymnasium.wrappers.TransformObservation(Counter(**own), np.zeros_like, None)

    policy = cloned(small("ppo", constant, demonstrations=lambda _: 0, **QUICK | options))
    assert policy.value([0]) == pytest.approx(5, abs=0.1)


def test_nested_actions_are_cloned():
    def operate(seen):
        lit = int(seen[0])
        return {"tool": 5 + lit, "dials": ([10 + 10 * lit], [lit, lit])}

    assert (
        mean_return(cloned(small("ppo", Console, demonstrations=operate, **QUICK)), Console())
        > 11.7
    )


def test_a_controller_with_a_memory_is_reset_and_cloned_into_a_recurrent_policy():
    class Remembering:
        def reset(self):
            self.cue = None

        def __call__(self, seen):
            self.cue = seen["cue"] if self.cue is None else self.cue
            return self.cue if seen["clock"] == 3 else 0

    options = QUICK | dict(recurrent=True, sequence_length=8, demonstrations=Remembering)
    assert mean_return(cloned(small("ppo", Recall, **options)), Recall()) == 1


@pytest.mark.parametrize("form", ["id", "folder", "data folder", "object"])
@pytest.mark.lowest
def test_a_dataset_gives_its_own_steps_and_masks(record, form, tmp_path):
    dataset = record(Masked(), lambda _, mask: np.flatnonzero(mask)[-1] + 1, count=20)
    folder = tmp_path / "datasets/own/logs-v0"
    given = {"id": "own/logs-v0", "folder": folder, "data folder": str(folder / "data")}
    module = small("dqn", Masked, demonstrations=given.get(form, dataset), **QUICK)
    assert mean_return(cloned(module), Masked()) == 5
    held = module.stream.demonstrations.read(np.arange(100), 0.5)
    assert (held.actions + 1).tolist() == [action for each in dataset for action in each.actions]
    assert held.discounts.tolist() == [0.5, 0.5, 0.5, 0.5, 0] * 20
    assert (
        held.observations["action_mask"][:5].tolist()
        == dataset[0].infos["action_mask"][:5].tolist()
    )


def spoil(name, value):
    def change(episode):
        episode[name][3] = value
        return episode

    return change


@pytest.mark.parametrize(
    ("env", "change", "message"),
    [
        ("MountainCarContinuous-v0", dict, r"observation space Box.*\(3,\).* but the environment"),
        ("Pendulum-v1", spoil("actions", 2.5), "Step 4 of the demonstrations.* action outside Box"),
        ("Pendulum-v1", spoil("actions", np.nan), "action outside Box"),
        ("Pendulum-v1", spoil("observations", np.nan), "step 3, demonstration.* not finite"),
        ("Pendulum-v1", spoil("rewards", np.inf), "reward that is not finite"),
    ],
)
def test_data_that_do_not_fit_are_refused_before_training(record, env, change, message):
    dataset = record(gymnasium.make("Pendulum-v1"), brake, change, count=1)
    with pytest.raises((OptionError, EnvError), match=message):
        fit(small("sac", env, demonstrations=dataset))
    assert not RUN.exists()


@pytest.mark.parametrize(
    ("env", "given", "message"),
    [
        (Lamp, lambda _: 2, r"action outside Discrete\(2\): 2"),
        (Lamp, lambda _: 0.5, r"action outside Discrete\(2\): 0.5"),
        (Lamp, lambda _: (1, None), "action that does not fit"),
        (Masked, lambda _: 1, "action that the mask forbids"),
        (Lamp, lambda seen, state: 0, "missing a required argument: 'state'"),
        (Lamp, "no/such-v0", "'no/such-v0' is neither"),
        (Lamp, ".", "'.' is neither"),
        (Lamp, "controllers:mountain_cat", "Did you mean 'mountain_car'"),
        (Lamp, [1, 2], "must be a Minari dataset, or a function"),
    ],
)
def test_a_wrong_controller_or_name_is_refused(env, given, message, record):
    with pytest.raises(OptionError, match=message):
        fit(small("ppo", env, demonstrations=given))


def test_a_share_of_each_batch_is_theirs_and_their_pull_fades():
    module = small(
        "dqn", Lamp, demonstrations=lambda _: 1, cloning_steps=0, imitation_half_life=10,
        imitation_coef=1, prioritized=True,
    )  # fmt: skip
    batches, loss = [], module.loss
    module.loss = lambda batch: batches.append((batch.actions.clone(), batch.extras)) or loss(batch)
    quiet_fit(module)
    assert all(actions[12:].all() for actions, _ in batches)
    assert not all(actions[11] for actions, _ in batches)
    assert batches[0][1]["imitation"].tolist() == [0] * 12 + [1 / 4] * 4
    assert batches[20][1]["imitation"].tolist() == [0] * 12 + [1 / 16] * 4
    assert batches[20][1]["weights"][12:].tolist() == [1] * 4


def test_the_normaliser_only_creeps_under_a_clone():
    class Drifting(Counter):
        """The controller stays at 0 and 1, and any other action leads far away."""

        def step(self, action):
            observation, *rest = super().step(action)
            return observation % 2 + 1000 * action, *rest

    module = small("ppo", Drifting, demonstrations=lambda _: 0, cloning_steps=0, total_timesteps=64)
    normalizer = module.policy.encoder.normalizers["observation"]
    seen = []
    look = LambdaCallback(on_train_start=lambda *_: seen.append(normalizer(torch.ones(1))))
    quiet_fit(module, callbacks=[look])
    assert seen[0] == pytest.approx(2**0.5)
    assert 0.01 < seen[0] - normalizer(torch.ones(1)) < 0.06


def test_the_curve_starts_at_the_controller_and_learning_does_not_wreck_it():
    options = dict(total_timesteps=2048, eval_freq=512, n_eval_episodes=20, cloning_steps=500)
    fit(PPOModule("MountainCar-v0", demonstrations=mountain_car, compile=False, **options))
    steps, scores = zip(*curves()["eval/episode_return"], strict=True)
    assert steps == (0, 512, 1024, 1536, 2048)
    assert min(scores) > -130  # The controller scores -120, and random play -200.


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_resume_is_exact_and_needs_the_demonstrations_no_more(algorithm):
    def build():
        unsaved = lambda seen: controller_of(algorithm)(seen)  # noqa: E731
        options = dict(cloning_steps=20, demonstration_episodes=2, normalize_observations=True)
        return small(algorithm, demonstrations=unsaved, **options)

    fit(build(), default_root_dir="unbroken")
    fit(build(), callbacks=[StopAt(100)])
    cli("fit", "--ckpt_path", LAST)
    assert_same_run(RUN, "unbroken" / RUN)


def test_a_resumed_run_takes_up_no_other_demonstrations():
    options = dict(cloning_steps=1, demonstration_episodes=1, total_timesteps=64)
    for saved_with, message in (
        (None, "cannot take up"),
        (balance, "cannot change demonstrations"),
    ):
        module = fit(small("ppo", demonstrations=saved_with, **options))
        with pytest.raises(CheckpointError, match=message):
            fit(
                small("ppo", demonstrations=mountain_car),
                module.run_folder / "checkpoints/last.ckpt",
            )


def test_a_trained_policy_teaches_and_init_from_is_not_cloned_over():
    teacher = fit(small("ppo", Lamp, demonstrations=lambda lit: int(lit[0]), **QUICK)).policy
    assert mean_return(cloned(small("dqn", Lamp, demonstrations=teacher, **QUICK)), Lamp()) == 4
    module = small("ppo", Lamp, demonstrations=lambda _: 0, init_from=LAST)
    assert mean_return(cloned(module), Lamp()) == 4


def test_a_reading_that_never_varied_in_the_logs_fades_in(record):
    def with_gauge(spread):
        source, space = np.random.default_rng(0), spaces.Box(0, 2e5, (2,))
        gauge = lambda seen: np.float32([*seen, source.normal(1e5, spread)])  # noqa: E731
        return gymnasium.wrappers.TransformObservation(Lamp(), gauge, space)

    dataset = record(with_gauge(0), lambda seen: int(seen[0]))
    options = QUICK | dict(total_timesteps=96, demonstrations=dataset)
    policy = quiet_fit(small("ppo", lambda: with_gauge(1000), **options)).policy
    assert mean_return(policy, with_gauge(1000)) == 4
    assert 0.01 < 1000 * policy.encoder.normalizers["observation"].scale[1] < 0.05


@pytest.mark.parametrize(
    ("wrapper", "bounds", "message"),
    [
        ("RescaleAction", (-1, 1), "action space"),
        ("RescaleObservation", (250, 330), "observation space"),
    ],
)
def test_logs_in_other_units_are_refused(record, wrapper, bounds, message):
    env = getattr(gymnasium.wrappers, wrapper)(
        gymnasium.make("Pendulum-v1"), *map(np.float32, bounds)
    )
    dataset = record(env, lambda _: np.zeros(1, np.float32), count=1)
    with pytest.raises(OptionError, match=f"demonstrations have the {message}"):
        fit(small("sac", demonstrations=dataset))


def test_a_named_controller_gives_the_same_run_and_stays_out_of_the_best_checkpoint():
    options = dict(cloning_steps=20, demonstration_episodes=2, total_timesteps=100)
    name = "test_demonstrations:balance"
    cli("fit", *small_flags("dqn", demonstrations=name, **options), "--seed_everything=0")
    module = quiet_fit(small("dqn", demonstrations=balance, **options))
    assert_same(saved()["state_dict"], module.state_dict())
    assert saved()["hyper_parameters"]["demonstrations"] == name
    cli("test", "--ckpt_path", BEST)  # It needs no --trust.


class Steady:
    def __init__(self, action):
        self.act = lambda _: action


def test_a_flag_names_a_controllers_class_and_its_arguments():
    given = "{class_path: 'test_demonstrations:Steady', init_args: {action: 1}}"
    cli("fit", *small_flags("dqn", demonstrations=given, **QUICK))
    assert load_policy(LAST).act([0, 0, 0, 0]) == 1


def test_a_vector_environment_serves_a_controller():
    env = gymnasium.vector.SyncVectorEnv([Lamp] * 3)
    policy = cloned(small("dqn", env, demonstrations=lambda lit: int(lit[0]), **QUICK))
    assert [policy.act([lit]) for lit in (0, 1)] == [0, 1]
