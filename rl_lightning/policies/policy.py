"""The part of an agent that acts. It needs no environment, trainer or optimiser."""

import dataclasses
from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from rl_lightning import user_code
from rl_lightning.envs.actions import nest_actions, split_actions
from rl_lightning.envs.layout import Arrays, Layout
from rl_lightning.envs.masks import MASK
from rl_lightning.envs.spaces import choice_counts, space_from_data, space_to_data
from rl_lightning.errors import EnvError, OptionError
from rl_lightning.policies import serving
from rl_lightning.policies.actions import action_head
from rl_lightning.policies.encoders import Encoder, Tensors
from rl_lightning.policies.networks import Activation
from rl_lightning.policies.normalizers import RewardScale
from rl_lightning.redaction import without_secrets

NETWORK_OPTIONS = (
    "frame_stack", "normalize_observations", "normalize_pixels", "encoder", "conv_arch", "net_arch",
    "activation", "layer_norm",
)  # fmt: skip
"""The fields of a `PolicySpec` that are every algorithm's options, under the same names."""

NOT_IN_THE_WEIGHTS = (
    "observation_space", "action_space", "masked", "epsilon", "log_std_init", "sequence_length",
)  # fmt: skip
"""The fields that may differ between two policies that can share their weights."""

_SPACES = ("observation_space", "action_space")
_ORIGIN = "origins."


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
    # For SAC's critics:
    batch_norm: bool = False
    forecast_arch: list[int] | None = None

    def to_data(self) -> dict[str, Any]:
        return {
            name: space_to_data(value)
            if name in _SPACES
            else user_code.describe_option(name, value)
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


class Example(NamedTuple):
    """Rows of demonstrations."""

    observations: dict[str, Tensor]
    actions: Tensor
    returns: Tensor
    """Discounted, in scaled rewards."""
    continues: Tensor
    """The row follows on from the one before, in the same episode."""


class Policy(nn.Module, ABC):
    """Takes raw observations: many in `act_batch`, and one in `act` and the three questions.

    `forward` takes batches of inputs, as `Layout` makes them.
    """

    init_args: dict[str, Any]
    """What a subclass's own `__init__` took beside the spec. A checkpoint keeps them."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        policy = super().__new__(cls)
        given = user_code.own_arguments(cls, args, kwargs, "spec") or {}
        own = {name: value for name, value in given.items() if not isinstance(value, PolicySpec)}
        vars(policy)["init_args"] = without_secrets(user_code.describe(own))
        return policy

    def __init__(self, spec: PolicySpec) -> None:
        super().__init__()
        self.spec = spec
        self.layout = Layout(
            spec.observation_space,
            choice_counts(spec.action_space),
            spec.frame_stack,
            spec.memory_size,
            masked=spec.masked,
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
        self._memory: np.ndarray | None = None
        self.register_state_dict_post_hook(_save_origins)  # type: ignore[no-untyped-call]
        self.register_load_state_dict_pre_hook(_load_origins)  # type: ignore[no-untyped-call]

    @abstractmethod
    def forward(self, inputs: Tensors, noise: Tensor) -> Choice:
        """An action for each row. Zero noise gives the greedy one."""

    def draw_noise(self, source: np.random.Generator, rows: tuple[int, ...]) -> np.ndarray:
        """Noise with which `forward` samples from the policy."""
        return self.head.draw_noise(source, rows)

    def choose_blindly(self, inputs: Arrays, noise: np.ndarray) -> Choice | None:
        """What `forward` would give, if the noise alone decides it. That spares the network."""
        return None

    def values(self, inputs: Tensors) -> Tensor:
        """Each row's expected return, in scaled rewards; or 0, if the policy learns none."""
        return torch.zeros(len(inputs[self.layout.leaves[0].name]), device=self.device)

    def imitation_loss(self, shown: Example) -> Tensor:
        """What cloning minimises. By default, the distance of the greedy action."""
        noise = shown.returns.new_zeros(len(shown.returns), *self.noise_shape)
        if not (actions := self(shown.observations, noise).actions).requires_grad:
            raise OptionError(f"demonstrations needs {type(self).__name__}.imitation_loss.")
        return (actions - shown.actions).square().mean()

    def constrain_weights(self) -> None:
        """Runs after each step of cloning."""

    def mask_in(self, inputs: Tensors) -> Tensor | None:
        """The allowed actions, `[rows, choices]`, wherever the environment keeps them."""
        layout = self.layout
        if MASK in inputs or not layout.mask_leaves:
            return inputs.get(MASK)
        parts = [inputs[leaf.name] for leaf in layout.mask_leaves]
        newest = [part[:, -1] if layout.frames > 1 else part for part in parts]
        return torch.cat([part[..., None].flatten(1) for part in newest], 1) != 0

    def reset(self) -> None:
        """Starts a new episode: forgets stacked frames and recurrent memory."""
        self._memory = None

    def act(self, observation: Any, deterministic: bool = True, action_mask: Any = None) -> Any:
        """An action that `env.step` takes. Sampling draws on NumPy's global generator."""
        raw = serving.read_one(self.layout, observation, action_mask)
        actions, self._memory = self._choose(raw, self._memory, deterministic)
        return split_actions(actions, self.spec.action_space)[0]

    def act_batch(
        self,
        observations: Any,
        memory: np.ndarray | None = None,
        action_mask: Any = None,
        deterministic: bool = True,
    ) -> tuple[Any, np.ndarray | None]:
        """An action for each row, and what to pass as `memory` next. The policy does not change.

        A row of zeros in `memory` starts that row's episode afresh.
        """
        self.require_plain_act("act_batch")
        raw = serving.read_batch(self.layout, observations, action_mask)
        actions, memory = self._choose(raw, memory, deterministic)
        return nest_actions(actions, self.spec.action_space), memory

    def predict(self, batch: Any) -> Any:
        """Actions for a `DataLoader`'s batch: observations, or observations and their masks."""
        is_tuple = isinstance(self.spec.observation_space, spaces.Tuple)
        if isinstance(batch, list) and (not is_tuple or self.layout.masked):
            observations, *masks = batch
        else:
            observations, masks = batch, []
        given = tuple(observations) if isinstance(observations, list) else observations
        return self.act_batch(given, None, *masks)[0]

    def require_plain_act(self, what: str) -> None:
        if type(self).act is not Policy.act:
            raise OptionError(
                f"{what} would leave out {type(self).__name__}.act. Override forward instead, "
                "which training uses too."
            )

    def q_values(self, observation: Any) -> np.ndarray:
        """The expected discounted return of each action, in the environment's own rewards."""
        raise NotImplementedError(f"{type(self).__name__} learns no Q-values. DQN's policy does.")

    def probabilities(self, observation: Any, action_mask: Any = None) -> Any:
        """The probability of each action, nested like their space."""
        raise NotImplementedError(f"{type(self).__name__} learns no probabilities. PPO's does.")

    def value(self, observation: Any, action_mask: Any = None) -> float:
        """The expected discounted return, in the environment's own rewards."""
        raise NotImplementedError(f"{type(self).__name__} learns no values.")

    @property
    def device(self) -> torch.device:
        return self.reward_scale.unit.device

    @property
    def hidden_sizes(self) -> list[int]:
        if self.spec.net_arch is None:
            return [] if self.encoder.is_deep and self.spec.conv_arch is None else [64, 64]
        return self.spec.net_arch

    @torch.no_grad()
    def _choose(
        self, raw: Arrays, memory: np.ndarray | None, deterministic: bool
    ) -> tuple[np.ndarray, np.ndarray | None]:
        layout = self.layout
        if layout.masked and MASK not in raw and not layout.mask_leaves:
            raise EnvError(
                "This policy learned with action masks, and without one could choose a forbidden "
                'action. Pass action_mask, such as info["action_mask"].'
            )
        inputs = serving.with_memory(layout, raw, memory)
        rows = len(raw[layout.leaves[0].name])
        if deterministic:
            noise = np.zeros((rows, *self.noise_shape), np.float32)
        else:
            noise = self.draw_noise(np.random, (rows,)).astype(np.float32)  # type: ignore[arg-type]
        choice = self(self._tensors(inputs), torch.from_numpy(noise).to(self.device))
        state = None if choice.memory is None else choice.memory.cpu().numpy()
        return choice.env_actions.cpu().numpy(), serving.next_memory(layout, inputs, state)

    def _inputs(self, observation: Any, action_mask: Any = None) -> Tensors:
        raw = serving.read_one(self.layout, observation, action_mask)
        return self._tensors(serving.with_memory(self.layout, raw, self._memory))

    def _tensors(self, arrays: Arrays) -> Tensors:
        device = self.device
        # A copy, since the last bit of a product can depend on how memory is aligned.
        return {
            name: torch.from_numpy(array).to(device, copy=True) for name, array in arrays.items()
        }


def is_origin(key: str) -> bool:
    return key.startswith(_ORIGIN)


def _save_origins(policy: Policy, state: dict[str, Any], prefix: str, _: Any) -> None:
    """They belong with the weights, but are no buffers: not every device has 64-bit floats."""
    for name, origin in policy.layout.origins.items():
        state[f"{prefix}{_ORIGIN}{name}"] = torch.tensor(origin)


def _load_origins(policy: Policy, state: dict[str, Any], prefix: str, *_: Any) -> None:
    keys = [key for key in state if key.startswith(prefix + _ORIGIN)]
    if keys or f"{prefix}reward_scale.unit" in state:  # Or only some layers are being loaded.
        policy.layout.origins = {
            key.removeprefix(prefix + _ORIGIN): state.pop(key).cpu().numpy() for key in keys
        }
