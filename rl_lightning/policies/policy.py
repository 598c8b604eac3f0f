"""The part of an agent that acts. It needs no environment, trainer or optimiser."""

import dataclasses
from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from rl_lightning import user_code
from rl_lightning.envs.batch import split_actions
from rl_lightning.envs.layout import MASK, Arrays, Layout, rows_without_choice, stack_masks
from rl_lightning.envs.spaces import choice_counts, space_from_data, space_to_data
from rl_lightning.errors import EnvError
from rl_lightning.policies.actions import action_head
from rl_lightning.policies.encoders import Encoder, Tensors
from rl_lightning.policies.networks import Activation
from rl_lightning.policies.normalizers import RewardScale

NETWORK_OPTIONS = (
    "frame_stack", "normalize_observations", "normalize_pixels", "encoder", "conv_arch", "net_arch",
    "activation", "layer_norm",
)  # fmt: skip
"""The fields of a `PolicySpec` that are every algorithm's options, under the same names."""

_SPACES = ("observation_space", "action_space")


@dataclasses.dataclass(frozen=True, kw_only=True)
class PolicySpec:
    """All that it takes to build a policy. A checkpoint keeps it beside the weights."""

    observation_space: Space[Any]
    action_space: Space[Any]
    masked: bool = False
    frame_stack: int = 1
    normalize_observations: bool = False
    normalize_pixels: bool = False
    encoder: user_code.Part | None = None
    conv_arch: list[list[int]] | None = None
    net_arch: list[int] | None = None
    activation: Activation = "relu"
    layer_norm: bool = False
    # For a Q-network:
    epsilon: float = 0.0
    dueling: bool = False
    noisy: bool = False
    n_quantiles: int = 1
    # For an actor and critic:
    critic: bool = True
    log_std_init: float = 0.0
    memory_size: int = 0
    sequence_length: int = 1

    def to_data(self) -> dict[str, Any]:
        return {
            name: space_to_data(value) if name in _SPACES else user_code.describe(value)
            for name, value in vars(self).items()
        }

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Self:
        return cls(**{**data, **{name: space_from_data(data[name]) for name in _SPACES}})


class Choice(NamedTuple):
    actions: Tensor
    """As the losses count them: from 0, or before scaling and clipping."""
    env_actions: Tensor
    """As the environment takes them."""
    memory: Tensor | None = None
    scores: Tensor | None = None
    """Log-probability and value, `[rows, 2]`, if a second pass for them would cost much."""


class Policy(nn.Module, ABC):
    """Takes raw observations, one at a time, in `act` and the three questions below it.

    `forward` takes batches of inputs, as `Layout` makes them.
    """

    def __init__(self, spec: PolicySpec) -> None:
        super().__init__()
        self.spec = spec
        mask_groups = choice_counts(spec.action_space) if spec.masked else []
        self.layout = Layout(
            spec.observation_space, mask_groups, spec.frame_stack, spec.memory_size
        )
        self.encoder = Encoder(
            self.layout,
            normalize=spec.normalize_observations,
            normalize_pixels=spec.normalize_pixels,
            custom=spec.encoder,
            conv_arch=spec.conv_arch,
        )
        self.head = action_head(spec.action_space, spec.log_std_init)
        self.reward_scale = RewardScale()
        self.noise_shape = self.head.noise_shape
        self._previous: tuple[Arrays, np.ndarray | None] | None = None

    @abstractmethod
    def forward(self, inputs: Tensors, noise: Tensor) -> Choice:
        """An action for each row. Zero noise gives the greedy one."""

    def draw_noise(self, source: np.random.Generator, rows: tuple[int, ...]) -> np.ndarray:
        """Noise with which `forward` samples from the policy."""
        return self.head.draw_noise(source, rows)

    def choose_blindly(self, inputs: Arrays, noise: np.ndarray) -> Choice | None:
        """What `forward` would give, if the noise alone decides it. That spares the network."""
        return None

    def reset(self) -> None:
        """Starts a new episode: forgets stacked frames and recurrent memory."""
        self._previous = None

    @torch.no_grad()
    def act(self, observation: Any, deterministic: bool = True, action_mask: Any = None) -> Any:
        """An action that `env.step` takes. Sampling draws on NumPy's global generator."""
        arrays = self._arrays(observation, action_mask)
        if deterministic:
            noise = np.zeros((1, *self.noise_shape), np.float32)
        else:
            noise = self.draw_noise(np.random, (1,)).astype(np.float32)  # type: ignore[arg-type]
        choice = self(self._tensors(arrays), torch.from_numpy(noise).to(self.device))
        self._previous = arrays, None if choice.memory is None else choice.memory.cpu().numpy()
        return split_actions(choice.env_actions.cpu().numpy(), self.spec.action_space)[0]

    def q_values(self, observation: Any) -> np.ndarray:
        """The expected discounted return of each action, in the environment's own rewards."""
        raise NotImplementedError("Only DQN learns Q-values. Ask this policy for probabilities().")

    def probabilities(self, observation: Any, action_mask: Any = None) -> np.ndarray:
        """The probability of each action."""
        raise NotImplementedError("DQN learns no probabilities. Ask this policy for q_values().")

    @abstractmethod
    def value(self, observation: Any, action_mask: Any = None) -> float:
        """The expected discounted return, in the environment's own rewards."""

    @property
    def device(self) -> torch.device:
        return self.reward_scale.unit.device

    @property
    def hidden_sizes(self) -> list[int]:
        if self.spec.net_arch is None:
            return [] if self.encoder.is_deep and self.spec.conv_arch is None else [64, 64]
        return self.spec.net_arch

    def _inputs(self, observation: Any, action_mask: Any = None) -> Tensors:
        return self._tensors(self._arrays(observation, action_mask))

    def _tensors(self, arrays: Arrays) -> Tensors:
        device = self.device
        # A copy, since the last bit of a product can depend on how memory is aligned.
        return {
            name: torch.from_numpy(array).to(device, copy=True) for name, array in arrays.items()
        }

    def _arrays(self, observation: Any, action_mask: Any) -> Arrays:
        layout = self.layout
        # A whole stack, as Gymnasium's FrameStackObservation gives, stands in for our own.
        is_stack = getattr(observation, "shape", None) == (layout.frames, *layout.leaves[0].shape)
        frames = observation if is_stack and layout.frames > 1 else [observation]
        raw = layout.stack(frames, [None])
        layout.check_values(raw)
        if action_mask is not None:
            groups = choice_counts(self.spec.action_space)
            if not groups:
                raise EnvError("action_mask cannot apply to continuous actions.")
            raw[MASK] = stack_masks([action_mask], sum(groups))
            if rows_without_choice(raw[MASK], groups).any():
                raise EnvError("action_mask forbids every action.")
        if len(frames) > 1:
            name = layout.leaves[0].name
            stack, raw[name] = raw[name][None], raw[name][-1:]
            return {**self._advance(raw), name: stack}
        return self._advance(raw)

    def _advance(self, raw: Arrays) -> Arrays:
        if self._previous is None:
            return self.layout.first_inputs(raw)
        previous, memory = self._previous
        return self.layout.next_inputs(previous, raw, memory)
