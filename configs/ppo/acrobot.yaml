# PPO on Acrobot-v1.
model:
  class_path: PPOModule
  init_args:
    env: Acrobot-v1
    total_timesteps: 70_000
    n_steps: 32
    gamma: 0.98
    gae_lambda: 0.9
    clip_range: 0.3
    ent_coef: 0.02
    learning_rate: {start: 2.0e-3, end: 0}
    n_eval_episodes: 20
    eval_freq: 10_000
