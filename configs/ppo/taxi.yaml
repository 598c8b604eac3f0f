# PPO on Taxi, with its action masks.
model:
  class_path: PPOModule
  init_args:
    env: Taxi  # The newest version that Gymnasium has.
    total_timesteps: 400_000
    n_envs: 16
    n_steps: 128
    batch_size: 256
    n_epochs: 5
    activation: tanh
    layer_norm: false
    learning_rate: {start: 2.0e-3, end: 0}
    n_eval_episodes: 100
    n_eval_envs: 100
    eval_freq: 100_000
