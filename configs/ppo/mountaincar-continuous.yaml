# PPO on MountainCarContinuous-v0.
model:
  class_path: PPOModule
  init_args:
    env: MountainCarContinuous-v0
    total_timesteps: 99_000
    n_steps: 128
    gamma: 0.995
    gae_lambda: 0.95
    ent_coef: 0
    log_std_init: 1  # Pushes that are mostly at full power find the flag by chance.
    n_eval_episodes: 20
    eval_freq: 20_000
