"""Exported files give `policy.act`'s answers, without this package."""

import functools
import pickle
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import LAST, SWITCHES, cli, fit, small
from toy_envs import OneStep, Recall

from rl_lightning import export, load_policy
from rl_lightning.errors import MissingExtraError, OptionError

ROWS = 12
MIXED = spaces.Dict(
    image=spaces.Box(0, 255, (36, 40, 3), np.uint8),
    parts=spaces.Tuple([spaces.MultiDiscrete([2, 3], start=[10, -1]), spaces.MultiBinary(2)]),
)


def toy(observation_space, action_space):
    observation_space.seed(0), action_space.seed(0)
    pairs = ([space.sample() for _ in range(2)] for space in (observation_space, action_space))
    return functools.partial(OneStep, observation_space, action_space, *pairs)


CASES = {
    "scaled and clipped": ("ppo", toy(spaces.Box(50, 60, (3,)), spaces.Box(7, 9, (2, 1))), {}),
    "rainbow with masks": ("dqn", Recall, SWITCHES),
    "squashed": ("sac", toy(spaces.Box(50, 60, (3,)), spaces.Box(7, 9, (2, 1))), {}),
    "memory": ("ppo", Recall, dict(recurrent=True, memory_size=8)),
    "nested": ("reinforce", toy(MIXED, spaces.MultiDiscrete([2, 3], start=[5, -1])), {}),
    "frames": (
        "dqn",
        toy(spaces.Box(0, 255, (12, 12), np.uint8), spaces.Discrete(25, start=-2)),
        dict(frame_stack=3, normalize_pixels=True),
    ),
}  # fmt: skip

WITHOUT_US = """
import pickle, sys
sys.modules["rl_lightning"] = sys.modules["torch"] = None
import onnxruntime
session = onnxruntime.InferenceSession("policy.onnx")
feeds = pickle.load(sys.stdin.buffer)
assert [each.name for each in session.get_inputs()] == list(feeds[0])
assert {each.shape[0] for each in session.get_inputs() + session.get_outputs()} == {"batch"}
pickle.dump([session.run(None, feed) for feed in feeds], sys.stdout.buffer)
"""


def trained(case):
    """A policy whose weights are large enough for its actions to vary."""
    algorithm, env, options = CASES[case]
    module = small(algorithm, env, total_timesteps=40, eval_freq=0, learning_rate=0, **options)
    for weight in module.policy.parameters():
        if weight.ndim > 1:
            torch.nn.init.normal_(weight, std=2 / weight[0].numel() ** 0.5)
    fit(module)
    return load_policy(LAST)


def episode_of(policy):
    """Each step's named inputs, as a deployment would keep them, and `act`'s action."""
    layout, space = policy.layout, policy.spec.observation_space
    space.seed(1)
    frames, feeds, actions = [], [], []
    for step in range(ROWS):
        observation = space.sample()
        frames = [*frames[1:], observation] if frames else [observation] * layout.frames
        feed = {
            leaf.name: np.array([frames if len(frames) > 1 else leaf.pick(observation)], leaf.dtype)
            for leaf in layout.leaves
        }
        mask = np.arange(3) != step % 3 if layout.masked else None
        feeds.append(feed if mask is None else {**feed, "action_mask": mask[None]})
        actions.append(policy.act(observation, action_mask=mask))
    assert len({np.asarray(action).tobytes() for action in actions}) > 1
    return feeds, np.array(actions)


@pytest.mark.parametrize("case", CASES)
def test_both_formats_act_like_the_policy_on_one_row_or_many(case):
    policy = trained(case)
    feeds, expected = episode_of(policy)
    export(LAST, "policy.pt2")
    module = torch.export.load("policy.pt2").module()

    def run(feed):
        tensors = {name: torch.tensor(rows) for name, rows in feed.items()}
        observation = policy.layout.nest([tensors.pop(leaf.name) for leaf in policy.layout.leaves])
        return [output.numpy() for output in module(observation, **tensors)]

    answers, memory = [], [np.zeros((1, 8), np.float32)] * (case == "memory")
    for feed in feeds:
        feed.update(zip(["memory"], memory, strict=False))
        answers.append(run(feed))
        memory = answers[-1][1:]
    batch = {name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]}
    assert np.concatenate([answer[0] for answer in answers]) == pytest.approx(expected, abs=1e-5)
    assert run(batch)[0] == pytest.approx(expected, abs=1e-5)

    signature = export(LAST, "policy.onnx")
    assert list(signature["inputs"]) == list(batch)
    result = subprocess.run(
        [sys.executable, "-c", WITHOUT_US],
        input=pickle.dumps([feeds[0], batch]),
        capture_output=True,
    )
    assert not result.returncode, result.stderr.decode()
    one, many = pickle.loads(result.stdout)
    assert one[0] == pytest.approx(expected[:1], abs=1e-5)
    assert many[0] == pytest.approx(expected, abs=1e-5)
    assert many[-1] == pytest.approx(run(batch)[-1], abs=1e-5)
    assert sorted(path.name for path in Path().glob("policy*")) == ["policy.onnx", "policy.pt2"]
    for path in Path().glob("policy*"):
        assert str(Path(torch.__file__).parent).encode() not in path.read_bytes()


def test_the_command_lists_inputs_and_outputs(capsys):
    trained("memory")
    cli("export", "--ckpt_path", LAST, "--output", "policy.pt2")
    assert capsys.readouterr().out.split("Wrote policy.pt2.\n")[1].splitlines() == [
        "Inputs:",
        "  observation.clock: float32 [batch, 1]",
        "  observation.cue: int64 [batch]",
        "  action_mask: bool [batch, 3]",
        "  memory: float32 [batch, 8]",
        "Outputs:",
        "  action: int64 [batch]",
        "  next_memory: float32 [batch, 8]",
    ]


class Branching(torch.nn.Module):
    def __init__(self, space):
        super().__init__()

    def forward(self, observation):
        return observation if observation.sum() > 0 else -observation


def test_what_cannot_be_exported_says_why(monkeypatch):
    fit(small("ppo", gymnasium.make("CartPole-v1"), total_timesteps=1, encoder=Branching))
    with pytest.raises(OptionError, match="cannot trace the encoder"):
        export(LAST, "policy.pt2", trust=True)
    with pytest.raises(OptionError, match=r"must end in \.onnx or \.pt2"):
        export(LAST, "policy.pt")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(MissingExtraError, match=r"rl-lightning\[export\]"):
        export(LAST, "policy.onnx")
    assert not list(Path().glob("*policy*"))
