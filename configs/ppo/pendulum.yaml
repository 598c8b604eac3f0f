# PPO on Pendulum-v1.
model:
  class_path: PPOModule
  init_args:
    env: Pendulum-v1
    total_timesteps: 80_000
    gamma: 0.95
    gae_lambda: 0.8
    ent_coef: 0
    n_eval_episodes: 20
    eval_freq: 16_000
