# Plain PPO on Pendulum-v1: two ReLU layers of 64, and each rollout of 2,048 as one batch.
model:
  class_path: PPOModule
  init_args:
    env: Pendulum-v1
    total_timesteps: 300_000
    n_envs: 1
    n_steps: 2048
    batch_size: null
    n_epochs: 10
    net_arch: [64, 64]
    activation: relu
    layer_norm: false
    normalize_observations: false
    normalize_rewards: false
    learning_rate: 3.0e-3
    gamma: 0.9
    gae_lambda: 0.95
    clip_range: 0.2
    ent_coef: 0
    vf_coef: 0.5
    max_grad_norm: null
