"""Bad input gets a message that names the cause, a non-zero exit, and no run folder."""

import sys
from pathlib import Path

import gymnasium
import pytest
from gymnasium import spaces
from helpers import DISCRETE, cli, fit, run_command, small, small_flags
from lightning.pytorch.accelerators import CUDAAccelerator, MPSAccelerator
from lightning.pytorch.callbacks import LambdaCallback
from toy_envs import Counter

from rl_lightning import PPOModule
from rl_lightning.algorithms import reinforce
from rl_lightning.errors import EnvError, OptionError


def refused(*arguments, match):
    with pytest.raises(SystemExit, match=match) as caught:
        cli(*arguments)
    assert caught.value.code
    assert not list(Path().glob("lightning_logs/*"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model.env CartPol-v1", "no environment 'CartPol-v1'. Did you mean 'CartPole-v1'"),
        ("--model.env cartpole-v1", "Did you mean 'CartPole-v1'"),
        ("--model.env LunarLander-v2", "Did you mean 'LunarLander-v3'"),
        ("--model.env nowhere:Env-v0", "No module 'nowhere' is installed or in the working"),
        ("--model.env toy_envs:Countr", "Did you mean 'Counter'"),
        ("--model.env my/env.py:Env", "not a module name"),
        ("--model.env_kwargs {lenght:3} --model.env toy_envs:Counter", "env_kwargs do not fit"),
        ("--model.env_kwargs.lenght 3 --model.env toy_envs:Counter-v0", "Did you mean 'length'"),
        (
            "--model.learning_rat 0.1",
            "PPO has no option 'learning_rat'. Did you mean 'learning_rate'",
        ),
        ("--model.buffer_size 10", "PPO has no option 'buffer_size'"),
        ("--model.gamma", "--model.gamma needs a value"),
        ("--gamma 0.9", "--model.gamma"),
        ("--trainer.acelerator cpu", "Did you mean 'trainer.accelerator'"),
        ("--trainer.devices many", "devices"),
        ("--trainer.precision 64", "precision must be 32, bf16-mixed or 16-mixed"),
        ("--trainer.val_check_interval 5", "Set eval_freq"),
        ("--trainer.gradient_clip_val 1", "max_grad_norm"),
        ("--model DQN", "Did you mean 'DQNModule'"),
        ("--model torch.nn.Linear", "not a subclass"),
        ("--config dqn/cartpol", "Did you mean 'dqn/cartpole'"),
        ("--seed_everything -1", "seed_everything must be a whole number"),
        (
            "--model DQNModule --model.env Pendulum-v1",
            "DQN needs a Discrete action space.*PPOModule",
        ),
        ("--model.gamma 1.5", "gamma cannot be 1.5: it must be less than or equal to 1"),
        ("--model.gamma .nan", "gamma cannot be nan"),
        ("--model.n_envs 0", "n_envs cannot be 0"),
        ("--model.n_envs true", "n_envs cannot be True"),
        ("--model.n_envs 1e9", "n_envs cannot be 1000000000"),
        ("--model.total_timesteps 1.5", "total_timesteps cannot be 1.5"),
        ("--model.total_timesteps 100,000", "total_timesteps cannot be '100,000'"),
        ("--model.learning_rate -1", "learning_rate cannot be -1"),
        ("--model.learning_rate 0,001", "learning_rate cannot be '0,001'"),
        ("--model.learning_rate.stat 1", "learning_rate cannot be"),
        ("--model.activation rlu", "'relu', 'tanh'"),
        ("--model.compile maybe", "auto, true or false"),
        ("--model.net_arch [64,", "--model.net_arch, line 1"),
        ("--model.wrappers gymnasium.wrappers.TimeLimt", "Did you mean 'TimeLimit'"),
        ("--model.wrappers gymnasium.wrappers.TimeLimit", "TimeLimit: missing .*max_episode_steps"),
        (
            "--model.optimizer.class_path torch.optim.SGD --model.optimizer.init_args.momentun 1",
            "Did you mean 'momentum'",
        ),
        ("--model.info_keys loss", "one of our curves"),
        ("--model.eval_env Acrobot-v1", "eval_env must have the observations"),
        ("--model.eval_freq 0 --model.reward_threshold 9", "reward_threshold needs evaluation"),
        (
            "--model DQNModule --model.buffer_size 8",
            r"batch_size \(128\) cannot exceed buffer_size",
        ),
        ("--model DQNModule --model.buffer_size 1e12", "needs .* GB of memory.*Lower buffer_size"),
        ("--model.n_steps 1e11", "needs .* GB of memory.*Lower n_steps"),
        ("--model.net_arch [1e6,1e6]", "smaller net_arch"),
        ("--model.net_arch [1e7]", "smaller net_arch"),
        ("--model.info_keys.cost median", "one of last, sum, mean, max"),
        ("--model.wrappers.init_args.token made-up", "cannot be .*'token': '<secret>'"),
        ("--model.env toy_envs:OldReset", r"reset\(\) takes no seed.*old Gym API"),
        ("--model.env toy_envs:BareReset", r"did not return \(observation, info\).*old Gym API"),
        ("--model.init_from nothing.ckpt", "Cannot read the checkpoint nothing.ckpt"),
        ("--trainer.default_root_dir /dev/null/runs", "Cannot make a run folder"),
    ],
)
def test_flags(flags, message):
    refused("fit", *flags.split(), match=message)


@pytest.mark.parametrize("algorithm", DISCRETE)
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("shape", r"an observation of shape \(1,\), but observation_space declares \(4,\)"),
        ("nan observation", "an observation that is not finite"),
        ("inf reward", "a reward that is not finite: inf"),
        ("two rewards", "a reward that is not one number"),
        ("empty mask", "an action mask that forbids every action"),
        ("long mask", "an action mask of 3 entries, not 2"),
        ("old step", r"4 values from step\(\), not 5.*old Gym API"),
    ],
)
def test_what_an_environment_returns(algorithm, fault, message):
    flags = small_flags(algorithm, env="toy_envs:Faulty", env_kwargs=f"{{fault: {fault}}}")
    refused("fit", *flags, match=f"At its step 7, training environment 0 gave {message}")


def test_the_environment_at_fault_is_named():
    class Late(Counter):
        observation_space = spaces.Discrete(3)

        def observe(self):
            return self.count

    def lengthen(_, module):
        module.envs.set_attr("length", [2, 2, 9])

    with pytest.raises(
        EnvError, match=r"step 3, training environment 2 .*outside Discrete\(3\): 3"
    ):
        fit(small("ppo", Late(2), n_envs=3), callbacks=[LambdaCallback(on_fit_start=lengthen)])


def test_reinforce_refuses_episodes_that_never_end(monkeypatch):
    monkeypatch.setattr(reinforce, "MAX_EPISODE_STEPS", 600)
    flags = small_flags("reinforce", env="toy_envs:Counter", env_kwargs="{length: -1}")
    refused("fit", *flags, match="not ended after 600 steps.*max_episode_steps")


def test_a_missing_extra_is_named(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("gymnasium.envs.box2d")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "Box2D", None)
    refused("fit", "--model.env=LunarLander-v3", match=r'pip install "rl-lightning\[box2d\]"')


@pytest.mark.skipif(CUDAAccelerator.is_available() or MPSAccelerator.is_available(), reason="GPU")
@pytest.mark.parametrize("accelerator", ["gpu", "cuda", "mps"])
def test_an_absent_gpu(accelerator):
    refused(
        "fit", "--trainer.accelerator", accelerator, match=r"\AError: [^\n]*no such GPU[^\n]*\Z"
    )


def test_unsupported_spaces():
    class Talks(Counter):
        observation_space = spaces.Dict(mission=spaces.Text(5))

    class Composite(Counter):
        action_space = spaces.Tuple([spaces.Sequence(spaces.Discrete(2))])

    with pytest.raises(EnvError, match=r"'observation\.mission' is Text.*wrapper"):
        PPOModule(Talks)
    with pytest.raises(EnvError, match=r"'action\.0' is Sequence.*wrapper"):
        PPOModule(Composite)
    with pytest.raises(EnvError, match=r"int is not a gymnasium\.Env"):
        PPOModule(lambda: 3)
    with pytest.raises(OptionError, match="already built"):
        PPOModule(gymnasium.make("CartPole-v1"), env_kwargs={"a": 1})


def test_what_belongs_to_other_libraries_is_named():
    old_box = type("Box", (), {"__module__": "gym.spaces.box"})
    with pytest.raises(EnvError, match="comes from the old package gym"):
        PPOModule(type("Old", (Counter,), {"observation_space": old_box()}))
    parallel = type("ParallelEnv", (), {"__module__": "pettingzoo.utils.env", "step": None})
    with pytest.raises(EnvError, match="Game is a PettingZoo environment"):
        PPOModule(type("Game", (parallel,), {})())


def test_a_space_that_is_nested_too_deep():
    space = spaces.Discrete(2)
    for _ in range(2000):
        space = spaces.Dict(inner=space)
    deep = type("Deep", (Counter,), {"observation_space": space})
    for env in (deep, deep()):
        with pytest.raises(EnvError, match="nested more than 32 deep"):
            PPOModule(env)


@pytest.mark.parametrize(
    ("line", "folder", "limit", "used", "cache"),
    [
        ("0::/job/step", "job", "memory.max", "memory.current", "inactive_file"),
        (
            "4:memory:/job",
            "memory",
            "memory.limit_in_bytes",
            "memory.usage_in_bytes",
            "total_inactive_file",
        ),
    ],
)
def test_free_memory_counts_a_containers_limit(line, folder, limit, used, cache, monkeypatch):
    Path(folder).mkdir()
    for name, text in {
        limit: "900000000",
        used: "800000000",
        "memory.stat": f"{cache} 200000000",
    }.items():
        Path(folder, name).write_text(f"{text}\n")
    Path("own").write_text(f"{line}\n")
    monkeypatch.setattr("rl_lightning.memory._GROUPS", Path())
    monkeypatch.setattr("rl_lightning.memory._OWN_GROUPS", Path("own"))
    refused("fit", "--model=DQNModule", "--model.buffer_size=2e7", match=r"and 0\.3 GB is free")


def test_only_the_users_own_exception_has_a_traceback():
    ours = run_command("fit", "--model.env=Nope-v0")
    assert (ours.returncode, ours.stderr.count("\n")) == (1, 1)
    theirs = run_command("fit", "--model.env=toy_envs:Faulty", "--model.env_kwargs.fault=raise")
    assert theirs.returncode == 1
    assert 'toy_envs.py", line' in theirs.stderr
    assert theirs.stderr.endswith("KeyError: 'the simulator broke'\n")
    assert not list(Path().glob("lightning_logs/*"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("modle: {}", "unknown key 'modle'. Did you mean 'model'"),
        ("gamma: 0.9", "go under `model`"),
        ("model:\n  gamma: 0.9\n  gamma: 0.8", "line 2: 'gamma' is set twice"),
        ("model:\n\tgamma: 0.9", "line 2"),
        ("model: [1]", "must be a mapping"),
        ("", "must be a mapping"),
        ("trainer: {max_tme: 3}", "Did you mean 'trainer.max_time'"),
        ("model: !!python/object/apply:os.mkdir [ran]", "constructor"),
        ("a: &a [*a]", "expands to over"),
        ("model:" + "".join(f"\n  k{n}: 0" for n in range(20_000)), "over 10,000 keys"),
        ("#" * 1_000_001, "too large"),
    ],
    ids=lambda value: value[:20],
)
def test_configs(text, message):
    Path("bad.yaml").write_text(text)
    refused("fit", "--config", "bad.yaml", match=message)


def test_a_function_that_returns_one_shared_environment():
    env = Counter()
    assert fit(small("ppo", lambda: env, n_envs=1)).progress.last_evaluation == 3
    with pytest.raises(EnvError, match="returns the same environment each time"):
        fit(small("ppo", lambda: env, n_envs=2))


def test_a_mask_that_reset_left_out_is_not_ignored():
    class Late(Counter):
        def step(self, action):
            return *super().step(action)[:4], {"action_mask": [1, 0]}

    with pytest.raises(EnvError, match=r"action_mask in info, but reset\(\) gave none"):
        fit(small("ppo", Late))
