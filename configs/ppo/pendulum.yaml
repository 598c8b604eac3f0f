# PPO on Pendulum-v1.
model:
  class_path: PPOModule
  init_args:
    env: Pendulum-v1
    total_timesteps: 100_000
    n_envs: 8
    n_steps: 128
    batch_size: 256
    n_epochs: 10
    gamma: 0.95
    gae_lambda: 0.9
    learning_rate: {start: 2.0e-3, end: 0}
    n_eval_episodes: 40
    n_eval_envs: 40
    eval_freq: 25_000
