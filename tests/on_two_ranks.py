"""Run by each rank of `test_processes.py`. It saves what that test then compares."""

import dataclasses

import torch
from helpers import LAST, SWITCHES, StopAt, fit, small
from toy_envs import ByRank

from rl_lightning import Loss, PPOModule


class RankOneVetoes(PPOModule):
    def loss(self, batch):
        return super().loss(batch)._replace(veto=torch.tensor(self.global_rank == 1))


class GradientIsRankPlusOne(PPOModule):
    def loss(self, batch):
        return Loss((self.global_rank + 1) * next(self.parameters()).sum(), {})


class SeesEveryStep(PPOModule):
    def on_before_optimizer_step(self, *_):
        pass


class RankOneStops(PPOModule):
    def on_train_batch_end(self, *_):  # The last hook of a batch.
        self.trainer.should_stop = self.global_rank == 1


TWO_NODES = dict(strategy="ddp", devices=1, num_nodes=2)
ONE_UPDATE = dict(total_timesteps=1, n_epochs=1, batch_size=None, max_grad_norm=None)
CASES = {
    "dqn": ("dqn", dict(normalize_observations=True, normalize_rewards=True)),
    "rainbow": ("dqn", SWITCHES),
    "reinforce": ("reinforce", {}),
    "target_kl": ("ppo", dict(target_kl=1e-5, learning_rate=0.01)),
    "eager": ("ppo", {}),
    "compiled": ("ppo", dict(compile=True)),
    "stock": ("ppo", dict(cls=SeesEveryStep)),
    "veto": ("ppo", dict(cls=RankOneVetoes)),
    "gradient": ("ppo", dict(cls=GradientIsRankPlusOne, **ONE_UPDATE)),
    "threshold": ("ppo", dict(reward_threshold=6)),
    "solved": ("ppo", dict(reward_threshold=5)),
    "one stops": ("ppo", dict(cls=RankOneStops)),
}

results = {}
for name, (algorithm, options) in CASES.items():
    envs = []

    def make(envs=envs):
        envs.append(ByRank())
        return envs[-1]

    module = small(algorithm, make, **options)
    _ = module.env_source.habits
    envs.clear()  # They were only inspected.
    fit(module, **TWO_NODES, default_root_dir=name)
    moments = [
        state["exp_avg"].flatten()[0] for state in module.trainer.optimizers[0].state.values()
    ]
    results[name] = {
        "seeds": [seed for env in envs for seed in env.seeds],
        "shared": {
            "weights": module.state_dict(),
            "progress": dataclasses.asdict(module.progress),
            "first moment": moments[0] if moments else None,
        },
    }

# Its ranks collect unequal numbers of rows.
fit(small("reinforce", ByRank), callbacks=[StopAt(200)], **TWO_NODES)
fit(small("reinforce", ByRank), LAST, **TWO_NODES)
torch.save(results, f"rank{module.global_rank}.pt")
