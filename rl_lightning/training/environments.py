"""The environments that one call of a Trainer has open, for training and for evaluation."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from rl_lightning import seeding
from rl_lightning.envs.batch import EnvBatch, Turns
from rl_lightning.envs.layers import Call
from rl_lightning.envs.layout import Layout
from rl_lightning.envs.source import EnvSource
from rl_lightning.errors import OptionError
from rl_lightning.experience.calls import CallLog
from rl_lightning.experience.collector import Recovery
from rl_lightning.experience.stream import ExperienceStream


class TrainingEnvs:
    def __init__(self, source: EnvSource, stream: ExperienceStream, whole_episodes: bool) -> None:
        self.source = source
        self._stream = stream
        self._whole_episodes = whole_episodes
        self._recovery: Recovery | None = None

    def open(self) -> Recovery:
        """Brings them to where the run stands, the first time that anything needs them."""
        if self._recovery is None:
            self._recovery = self._stream.attach(self._build())
        return self._recovery

    def call(self, call: Call, may_change: bool) -> list[Any]:
        self.open()
        return self._stream.collector.call(call, may_change)

    @contextlib.contextmanager
    def lent(self, *, closed: bool) -> Iterator[EnvBatch]:
        """Training gives way, and afterwards plays its episodes in progress again."""
        self.open()
        collector = self._stream.collector
        envs = collector.envs
        assert envs is not None
        collector.remember(with_attributes=False)
        if closed:
            collector.detach()
        envs.device = None
        yield envs
        self._stream.attach(self._build() if closed else envs)

    def _build(self) -> EnvBatch:
        size, ranks = self._stream.collector.size, self._stream.ranks
        turns = Turns(ranks.index * size, ranks.count * size)
        return self.source.open_for_training(
            self._stream.policy.layout, size, turns, whole_episodes=self._whole_episodes
        )


class EvaluationEnvs:
    """Their own, unless the task allows only one instance at a time."""

    def __init__(
        self,
        source: EnvSource,
        layout: Layout,
        size: int,
        calls: CallLog,
        training: Callable[[], TrainingEnvs | None],
    ) -> None:
        self._source = source
        self._layout = layout
        self._size = size
        self._calls = calls
        self._training = training
        self._envs: EnvBatch | None = None

    @contextlib.contextmanager
    def held(self) -> Iterator[EnvBatch]:
        """What happens to them meanwhile leaves no trace on the training."""
        training = self._training_in_the_way()
        with seeding.globals_restored():
            if training is None:
                yield self._open()
            elif training.source is self._source:
                with training.lent(closed=False) as envs:
                    yield envs
            else:
                closed = not training.source.is_users_instance
                with training.lent(closed=closed), contextlib.closing(self):
                    yield self._open()

    def call(self, call: Call, may_change: bool) -> list[Any]:
        training = self._training_in_the_way()
        if training is not None and training.source is self._source:
            if may_change:
                raise OptionError(
                    "Evaluation borrows the training environment, so eval_envs cannot change "
                    "apart from it. Use model.envs alone."
                )
            return training.call(call, may_change)
        with self.held() as envs:
            return (
                self._calls.apply(envs, call) if may_change else envs.apply(call, range(envs.size))
            )

    def close(self) -> None:
        if self._envs is not None:
            envs, self._envs = self._envs, None
            envs.close()

    def _open(self) -> EnvBatch:
        if self._envs is None:
            with seeding.globals_restored():
                self._envs = self._source.open_for_evaluation(self._layout, self._size)
                if self._envs.is_new:
                    self._calls.repeat(self._envs)
        return self._envs

    def _training_in_the_way(self) -> TrainingEnvs | None:
        training = self._training()
        if training is None or self._source.disturbs_training:
            return training
        return training if training.source.habits.alone and self._source.habits.alone else None
