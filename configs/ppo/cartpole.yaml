# PPO on CartPole-v1, which is what `fit` runs with no arguments.
model:
  class_path: PPOModule
  init_args:
    env: CartPole-v1
    total_timesteps: 31_000
    n_envs: 16
    n_steps: 16
    batch_size: 256
    n_epochs: 5
    activation: tanh
    gamma: 0.995  # The cart takes hundreds of steps to drift off the track.
    gae_lambda: 0.95
    learning_rate: {start: 3.0e-3, end: 0}
    n_eval_episodes: 20
    eval_freq: 5_000
