"""The replay buffer against a naive one, and its priorities."""

import numpy as np
import pytest
from gymnasium import spaces
from helpers import quiet_fit, small
from hypothesis import given, settings
from hypothesis import strategies as st
from toy_envs import Counter

from rl_lightning.envs.batch import Ending
from rl_lightning.envs.layout import Layout
from rl_lightning.experience.collector import Step
from rl_lightning.experience.priorities import Priorities
from rl_lightning.experience.replay import ReplayBuffer


class Player:
    """Makes up episodes whose frames are all different, and keeps every stack whole."""

    def __init__(self, capacity, frames=1, shape=(3,), **options):
        self.layout = Layout(spaces.Box(0, 255, shape, np.uint8), [2], frames, masked=True)
        self.replay = ReplayBuffer(capacity, self.layout, **options)
        self.rows, self.inputs, self.newest = [], {}, {}
        self.count = 0

    def frame(self):
        self.count += 1
        frame = np.resize([self.count % 256, self.count // 256], self.layout.leaves[0].shape)
        return self.layout.stack([frame], [[self.count % 2, 1]])

    def play(self, steps):
        """Each step says how it ends for each environment. Between episodes, one may be idle."""
        played = []
        for step in steps:
            own = [self.step(env, ending) for env, ending in enumerate(step)]
            real = [row for row in own if row["number"] >= 0]
            before, after = (
                {name: np.concatenate([row[when][name] for row in own]) for name in own[0][when]}
                for when in ("before", "after")
            )
            numbers = np.array([row["number"] for row in own])
            endings = {row["env"]: Ending(row["terminated"], {}) for row in real if row["resets"]}
            lives = [env for env, ending in enumerate(step) if ending == "life"]
            if stepped := [row["env"] for row in real]:
                played.append(Step(before, numbers, numbers, after, endings, stepped, lives))
        if played:
            self.replay.add(played)

    def step(self, env, ending):
        if ending == "idle" and env not in self.inputs:
            return dict.fromkeys(("before", "after"), self.layout.blank_inputs(1)) | {"number": -1}
        before = self.inputs.pop(env, None) or self.layout.first_inputs(self.frame())
        after = self.layout.next_inputs(before, self.frame(), None)
        row = dict(before=before, after=after, env=env, number=len(self.rows), following=None)
        row |= dict(
            terminated=ending in ("terminated", "life"),
            resets=ending in ("terminated", "truncated"),
        )
        if previous := self.newest.pop(env, None):
            previous["following"] = row
        if not row["resets"]:
            self.inputs[env], self.newest[env] = after, row
        self.rows.append(row)
        return row

    def cut(self, env):
        self.replay.cut([env])
        self.inputs.pop(env, None)
        self.newest.pop(env, None)

    def everything(self, gamma=1.0, n_steps=1):
        return self.replay.read(np.arange(len(self.replay)), gamma, n_steps)


def test_replay_is_first_in_first_out_and_uniform():
    player, source = Player(100), np.random.default_rng(0)
    for number in range(160):
        player.play([[None]])
        if number == 9:
            assert player.everything().actions.tolist() == list(range(10))
    replay = player.replay
    assert len(replay) == 100
    batches = [replay.read(replay.choose(4, source), 0.9) for _ in range(5000)]
    assert batches[0].observations["observation"].shape == (4, 3)
    assert batches[0].actions.shape == batches[0].rewards.shape == (4,)
    assert all(len(batch.actions.unique()) == 4 for batch in batches)
    numbers, counts = np.unique([batch.actions.tolist() for batch in batches], return_counts=True)
    assert numbers.tolist() == list(range(60, 160))
    assert ((counts - 200) ** 2 / 200).sum() < 149  # Chi-squared, 99 degrees, p = 0.001.


endings = st.sampled_from([None] * 4 + ["terminated", "truncated", "life", "idle"])
rounds = st.lists(st.tuples(endings, endings, endings), min_size=1, max_size=5)


@settings(max_examples=300)
@given(
    st.integers(1, 25),
    st.integers(1, 4),
    st.integers(1, 4),
    st.lists(rounds | st.integers(0, 2), min_size=1, max_size=10),
)
def test_samples_equal_those_of_a_naive_buffer(capacity, frames, n_steps, script):
    player = Player(capacity, frames)
    for event in [[[None] * 3], *script]:
        player.cut(event) if isinstance(event, int) else player.play(event)
    held = player.everything(0.5, n_steps)
    assert sorted(held.actions.tolist()) == [row["number"] for row in player.rows[-capacity:]]
    for index, number in enumerate(held.actions.tolist()):
        steps = [player.rows[number]]
        while len(steps) < n_steps and steps[-1]["following"] and not steps[-1]["terminated"]:
            steps.append(steps[-1]["following"])
        assert held.rewards[index] == sum(0.5**k * step["number"] for k, step in enumerate(steps))
        assert held.discounts[index] == (0 if steps[-1]["terminated"] else 0.5 ** len(steps))
        for name in ("observation", "action_mask"):
            assert np.array_equal(held.observations[name][index], steps[0]["before"][name][0])
            assert np.array_equal(held.next_observations[name][index], steps[-1]["after"][name][0])


@pytest.mark.parametrize(
    ("ending", "rewards", "discounts"),
    [
        ("truncated", [0 + 0.9 + 1.62, 1 + 1.8 + 2.43, 2 + 2.7, 3], [0.729, 0.729, 0.81, 0.9]),
        ("terminated", [0 + 0.9 + 1.62, 1 + 1.8 + 2.43, 2 + 2.7, 3], [0.729, 0, 0, 0]),
    ],
)
def test_three_step_returns_never_cross_a_reset(ending, rewards, discounts):
    player = Player(10)
    player.play([[None]] * 3 + [[ending]] + [[None]] * 3)  # Step k pays k.
    held = player.everything(0.9, n_steps=3)
    assert held.rewards[:4].tolist() == pytest.approx(rewards)
    assert held.discounts[:4].tolist() == pytest.approx(discounts)


@pytest.mark.parametrize("capacity", [1, 2, 3, 7])
def test_more_environments_than_rows(capacity):
    options = dict(n_envs=5, buffer_size=capacity, batch_size=1, frame_stack=2, train_freq=1)
    replay = quiet_fit(small("dqn", lambda: Counter(9), total_timesteps=15, **options)).replay
    held = replay.read(np.arange(capacity), 1)
    before, after = held.observations["observation"], held.next_observations["observation"]
    assert sorted(before[:, 1, 0].tolist()) == [1, 1, 2, 2, 2, 2, 2][-capacity:]
    assert (after == before + 1).all()


def test_a_stack_of_four_atari_frames_takes_at_most_7200_bytes():
    player = Player(2000, frames=4, shape=(84, 84), alpha=0.6)
    for _ in range(40):  # Twice round the buffer, in games of 100 steps.
        player.play([[None]] * 99 + [["terminated"]])
        player.rows.clear()
    assert 7056 < sum(array.nbytes for array in player.replay.filled()) / 2000 <= 7200


def test_priorities_and_weights_follow_the_paper():
    priorities = Priorities(2000, alpha=0.5)
    rows = np.array([0, 700, 1999])
    priorities.update(rows, np.array([1.0, 4.0, 25.0]))  # Chances of 1/8, 2/8 and 5/8.
    drawn, counts = np.unique(priorities.sample(800, np.random.default_rng(0)), return_counts=True)
    assert drawn.tolist() == rows.tolist()
    assert counts.tolist() == pytest.approx([100, 200, 500], abs=1)
    assert priorities.weights(rows, beta=1).tolist() == pytest.approx([1, 1 / 2, 1 / 5], 1e-5)
    assert priorities.weights(rows, beta=0.5).tolist() == pytest.approx(
        [1, 0.5**0.5, 0.2**0.5], 1e-5
    )
    priorities.admit(np.array([3]))
    assert priorities.leaves[3] == pytest.approx(5)


@given(st.integers(1, 3000), st.data())
def test_the_tree_picks_what_a_running_total_would(capacity, data):
    priorities, size = Priorities(capacity, alpha=1), 16
    pairs = st.lists(
        st.tuples(st.integers(0, capacity - 1), st.floats(0, 1e4)), min_size=1, max_size=9
    )
    for batch in data.draw(st.lists(pairs, min_size=1, max_size=4)):
        priorities.update(*map(np.array, zip(*batch, strict=True)))
    totals = priorities.leaves.cumsum()
    points = (np.arange(size) + np.random.default_rng(1).random(size)) / size * totals[-1]
    expected = np.searchsorted(totals, points, side="right")
    assert priorities.sample(size, np.random.default_rng(1)).tolist() == expected.tolist()
