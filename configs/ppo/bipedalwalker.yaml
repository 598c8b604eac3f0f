# PPO on BipedalWalker-v3. Needs the extra `box2d`.
model:
  class_path: PPOModule
  init_args:
    env: BipedalWalker-v3
    total_timesteps: 4_000_000
    n_envs: 16
    n_steps: 512
    batch_size: 256
    net_arch: [128, 128]
    gamma: 0.993  # With less foresight, it runs too fast and falls.
    gae_lambda: 0.95
    ent_coef: 0
    learning_rate: {start: 3.0e-4, end: 0}
    n_eval_episodes: 40
    eval_freq: 500_000
