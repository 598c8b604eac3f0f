# PPO on BipedalWalker-v3. Needs the extra `box2d`.
model:
  class_path: PPOModule
  init_args:
    env: BipedalWalker-v3
    total_timesteps: 3_000_000
    n_envs: 16
    n_steps: 512
    batch_size: 256
    ent_coef: 0
    learning_rate: {start: 5.0e-4, end: 0}
    eval_freq: 300_000
