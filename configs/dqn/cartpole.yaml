# DQN on CartPole-v1, with double and three-step targets.
model:
  class_path: DQNModule
  init_args:
    env: CartPole-v1
    total_timesteps: 80_000
    n_envs: 8
    train_freq: 1
    layer_norm: true
    normalize_observations: true
    loss: mse
    double: true
    n_steps: 3
    gamma: 0.995  # The cart takes hundreds of steps to drift off the track.
    target_update_interval: 250
    learning_rate: {start: 2.0e-3, end: 0}
    n_eval_episodes: 20
