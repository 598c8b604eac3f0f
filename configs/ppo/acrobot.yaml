# PPO on Acrobot-v1.
model:
  class_path: PPOModule
  init_args:
    env: Acrobot-v1
    total_timesteps: 120_000
    n_steps: 64
    n_epochs: 5
    activation: tanh
    gae_lambda: 0.9
    clip_range: 0.3
    ent_coef: 0.05
    learning_rate: {start: 2.3e-3, end: 0}
    n_eval_episodes: 20
    eval_freq: 10_000
