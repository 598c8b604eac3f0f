"""The policy of SAC: a squashed Gaussian, and two critics that value its actions."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from rl_lightning.policies.encoders import Tensors
from rl_lightning.policies.networks import mlp, normalize_weights
from rl_lightning.policies.policy import Choice, Example, Policy, PolicySpec

_LOWEST_LOG_STD, _HIGHEST_LOG_STD = -5.0, 2.0
_SHIFT = math.log(-_LOWEST_LOG_STD / _HIGHEST_LOG_STD)  # An output of 0 gives a deviation of 1.
_CLONED_LOG_STD = -1.5
_FAINTEST_CHANGE = 1e-3
_MOST_FEATURES_PER_ACTION = 4
_EDGE = 0.98  # Nearer to 1, tanh is too flat to learn its way back.


class TwinCritics(nn.ModuleList):
    def forward(self, briefs: Tensor, *, learning: bool = False) -> Tensor:
        """Q-values `[2, rows]`, in scaled rewards, given what `SoftActorCritic.brief` makes.

        In `learning`, BatchNorm goes by these rows. Otherwise it goes by its running statistics,
        so that raising the value of every action in a batch does not cancel out.
        """
        return torch.stack([_through(critic, briefs, learning)[:, 0].float() for critic in self])


class SoftActorCritic(Policy):
    """Actor and critics share the encoder."""

    def __init__(self, spec: PolicySpec) -> None:
        super().__init__(spec)
        self.head.requires_grad_(False)  # The actor gives the spread, for each observation.
        features, actions, hidden = self.encoder.size, self.head.size, self.hidden_sizes
        self.actor = mlp([features, *hidden, 2 * actions], spec.activation, spec.layer_norm)
        crowding = features / (_MOST_FEATURES_PER_ACTION * actions) if spec.batch_norm else 1.0
        self._loudness = math.sqrt(max(crowding, 1.0))
        """Of actions. Under BatchNorm, many features would otherwise drown them out."""
        brief, self.forecaster = features + actions, nn.Sequential()
        if spec.forecast_arch is not None:
            self.forecaster = mlp([brief, *spec.forecast_arch, features + 1], "silu", False)
            brief += features + 1
        self.critics = TwinCritics(
            mlp([brief, *hidden, 1], spec.activation, spec.layer_norm, spec.batch_norm)
            for _ in range(2)
        )
        for network in filter(len, (self.actor, self.forecaster, *self.critics)):
            for weight in network[-1].parameters():
                weight.data *= 0.1

    def forward(self, inputs: Tensors, noise: Tensor) -> Choice:
        actions, _ = self.sample(self.encoder(inputs), noise)
        return Choice(actions, self.head.to_env(actions))

    def sample(self, features: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Actions from -1 to 1, given standard normal `noise`, and their log-probabilities."""
        mean, log_std = self._gaussian(features)
        unsquashed = mean + log_std.exp() * noise
        gaussian = -0.5 * noise**2 - log_std - 0.5 * math.log(2 * math.pi)
        # The log of tanh's slope, in a form that stays finite where tanh rounds to 1.
        log_slope = 2 * (math.log(2) - unsquashed - functional.softplus(-2 * unsquashed))
        return unsquashed.tanh(), (gaussian - log_slope).sum(1)

    def brief(self, features: Tensor, actions: Tensor) -> Tensor:
        """What the critics are told: these, and a forecast of where they lead (after TD7)."""
        pairs = self._pair(features, actions)
        return torch.cat([pairs, self.forecaster(pairs)], 1) if self.forecaster else pairs

    def brief_and_check(
        self, features: Tensor, actions: Tensor, rewards: Tensor, next_features: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """`brief`, and the forecast's loss. That loss trains the forecaster, and nothing else does.

        It foretells each feature's change and the reward, in units of their size in these rows.
        """
        pairs = self._pair(features, actions)
        if not self.forecaster:
            return pairs, None
        forecast = self.forecaster(pairs.detach())
        outcomes = torch.cat([next_features - features, rewards[:, None]], 1).detach().float()
        outcomes = outcomes * (outcomes.square().mean(0) + _FAINTEST_CHANGE**2).rsqrt()
        return torch.cat([pairs, forecast.detach()], 1), (forecast - outcomes).square().mean()

    def values(self, inputs: Tensors) -> Tensor:
        """The critics' mean Q-value of each row's greedy action, in scaled rewards."""
        features = self.encoder(inputs)
        actions, _ = self.sample(features, features.new_zeros(()))
        return self.critics(self.brief(features, actions)).mean(0)

    def imitation_loss(self, shown: Example) -> Tensor:
        features = self.encoder(shown.observations)
        values = self.critics(self.brief(features, shown.actions), learning=True)
        return (
            self.strays(features, shown.actions).mean() + (values - shown.returns).square().mean()
        )

    def strays(self, features: Tensor, actions: Tensor) -> Tensor:
        """How far each row's policy is from a narrow one around these actions."""
        mean, log_std = self._gaussian(features)
        distances = (mean.tanh() - actions.clamp(-_EDGE, _EDGE)) / math.exp(_CLONED_LOG_STD)
        return (distances.square() + (log_std - _CLONED_LOG_STD).square()).mean(1)

    def constrain_weights(self) -> None:
        normalize_weights(self.actor)
        normalize_weights(self.critics)

    @torch.no_grad()
    def value(self, observation: Any, action_mask: Any = None) -> float:
        return float(self.values(self._inputs(observation)) * self.reward_scale.unit)

    def _pair(self, features: Tensor, actions: Tensor) -> Tensor:
        return torch.cat([features, self._loudness * actions], 1)

    def _gaussian(self, features: Tensor) -> tuple[Tensor, Tensor]:
        mean, spread = self.actor(features).float().chunk(2, 1)
        share = (spread + _SHIFT).sigmoid()
        return mean, _LOWEST_LOG_STD + (_HIGHEST_LOG_STD - _LOWEST_LOG_STD) * share


def _through(network: Any, values: Tensor, learning: bool) -> Tensor:
    for layer in network:
        if isinstance(layer, nn.BatchNorm1d):
            state = layer.running_mean, layer.running_var, layer.weight, layer.bias
            values = functional.batch_norm(values, *state, learning, layer.momentum or 0.0)
        else:
            values = layer(values)
    return values
