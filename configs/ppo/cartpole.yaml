# PPO on CartPole-v1, which is what `fit` runs with no arguments.
model:
  class_path: PPOModule
  init_args:
    env: CartPole-v1
    total_timesteps: 40_000
    n_envs: 16
    n_steps: 32
    batch_size: 256
    n_epochs: 8
    learning_rate: {start: 2.0e-3, end: 0}
    n_eval_episodes: 20
