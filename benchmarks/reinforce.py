"""REINFORCE on CartPole, beside a plain PyTorch loop that samples through `torch.distributions`."""

import tempfile
import time

import gymnasium
import torch
from lightning import Trainer, seed_everything
from torch import nn

from rl_lightning import REINFORCEModule

STEPS = 100_000


def plain_loop() -> float:
    """Steps a second."""
    torch.set_num_threads(1)
    env = gymnasium.make("CartPole-v1")
    network = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 2))
    optimizer = torch.optim.Adam(network.parameters(), 1e-3)
    steps, began = 0, time.perf_counter()
    while steps < STEPS:
        (observation, _), log_probs, rewards, done = env.reset(seed=steps), [], [], False
        while not done:
            choices = torch.distributions.Categorical(logits=network(torch.from_numpy(observation)))
            action = choices.sample()
            log_probs.append(choices.log_prob(action))
            observation, reward, *endings, _ = env.step(action.item())
            rewards.append(reward)
            done = any(endings)
        for step in reversed(range(len(rewards) - 1)):
            rewards[step] += 0.99 * rewards[step + 1]
        returns = torch.tensor(rewards)
        optimizer.zero_grad()
        (-torch.stack(log_probs) * (returns - returns.mean()) / returns.std()).mean().backward()
        optimizer.step()
        steps += len(rewards)
    return steps / (time.perf_counter() - began)


def ours(n_envs: int, steps: int) -> float:
    model = REINFORCEModule(
        "CartPole-v1", total_timesteps=steps, n_envs=n_envs, net_arch=[64], activation="relu",
        learning_rate=1e-3, max_grad_norm=None, baseline=False, normalize_observations=False,
        normalize_rewards=False, eval_freq=0,
    )  # fmt: skip
    with tempfile.TemporaryDirectory() as folder:
        trainer = Trainer(accelerator="cpu", default_root_dir=folder, enable_progress_bar=False)
        began = time.perf_counter()
        trainer.fit(model)
        return model.num_timesteps / (time.perf_counter() - began)


def main() -> None:
    seed_everything(0)
    rates = {"Plain loop": plain_loop(), "Ours, one environment": ours(1, STEPS)}
    rates["Ours, 64 environments"] = ours(64, 10 * STEPS)
    for name, rate in rates.items():
        print(f"| {name} | {rate:,.0f} | {rate / rates['Plain loop']:.1f}x |")


if __name__ == "__main__":
    main()
