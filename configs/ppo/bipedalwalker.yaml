# PPO on BipedalWalker-v3. Needs the extra `box2d`.
model:
  class_path: PPOModule
  init_args:
    env: BipedalWalker-v3
    total_timesteps: 3_500_000
    n_envs: 32
    n_steps: 512
    batch_size: 256
    gamma: 0.997  # With less foresight, it runs too fast and falls.
    ent_coef: 0
    learning_rate: {start: 5.0e-4, end: 0}
    n_eval_episodes: 30
    eval_freq: 500_000
