# DQN on CartPole-v1.
model:
  class_path: DQNModule
  init_args:
    env: CartPole-v1
    total_timesteps: 100_000
    n_envs: 8
    train_freq: 1
    gradient_steps: 2
    batch_size: 64
    layer_norm: true
    loss: mse
    target_update_interval: 250
    learning_rate: {start: 1.0e-3, end: 0}
    n_eval_episodes: 20
