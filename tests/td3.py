"""TD3 (Fujimoto et al., 2018), from public names: several objectives, a replay, its own policy."""

import copy

import torch

import rl_lightning as rl


class Deterministic(rl.Policy):
    def __init__(self, spec, sigma, reach=1.0):
        super().__init__(spec)
        self.sigma, self.reach = sigma, reach
        sizes = [self.encoder.size, *self.hidden_sizes, self.head.size]
        self.actor = rl.mlp(sizes, spec.activation, spec.layer_norm)

    def mean(self, inputs):
        return self.reach * self.actor(self.encoder(inputs)).tanh()

    def forward(self, inputs, noise):
        actions = (self.mean(inputs) + self.sigma * noise).clamp(-1, 1)
        return rl.Choice(actions, self.head.to_env(actions))


class TD3Options(rl.Options):
    reach: rl.Share = 1.0
    tau: rl.Rate = 0.05


class TD3Module(rl.RLModule):
    options_class = TD3Options
    coefficient_names = ("tau",)

    def __init__(self, env, **options):
        super().__init__(env, **options)
        sizes = [self.policy.encoder.size + self.policy.head.size, *self.policy.hidden_sizes, 1]
        self.critics = torch.nn.ModuleList(rl.mlp(sizes, "relu", False) for _ in range(2))
        self.targets = copy.deepcopy(self.critics).requires_grad_(False)

    def build_policy(self, spec):
        return Deterministic(spec, 0.3, reach=self.options.reach)

    def train_dataloader(self):
        return rl.ReplayDataset(
            self.stream, buffer_size=500, batch_size=32, gamma=self.options.gamma
        )

    def objectives(self):
        return {
            "critic": rl.Objective(self.critic_loss, self.critics.parameters(), self.move_targets),
            "actor": rl.Objective(self.actor_loss, self.policy.parameters()),
        }

    def learn(self, samples):
        for sample in samples:
            self.update((sample, self.normal(*sample.actions.shape)), "critic")
            if self.num_updates % 2 == 0:
                self.update(sample, "actor")

    def q(self, critics, observations, actions):
        features = torch.cat([self.policy.encoder(observations), actions], 1)
        return torch.cat([critic(features) for critic in critics], 1)

    def critic_loss(self, batch):
        sample, noise = batch
        with torch.no_grad():
            actions = (self.policy.mean(sample.next_observations) + 0.1 * noise).clamp(-1, 1)
            following = self.q(self.targets, sample.next_observations, actions).amin(1)
            targets = self.policy.reward_scale(sample.rewards) + sample.discounts * following
        return (
            (self.q(self.critics, sample.observations, sample.actions) - targets[:, None])
            .square()
            .mean()
        )

    def actor_loss(self, sample):
        return -self.q(
            self.critics[:1], sample.observations, self.policy.mean(sample.observations)
        ).mean()

    def move_targets(self):
        for target, weight in zip(
            self.targets.parameters(), self.critics.parameters(), strict=True
        ):
            target.lerp_(weight, self.coefficients.tau)
