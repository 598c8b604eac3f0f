# DQN on CartPole-v1.
model:
  class_path: DQNModule
  init_args:
    env: CartPole-v1
    total_timesteps: 64_000
    n_envs: 8
    train_freq: 1
    normalize_rewards: false
    gamma: 0.995  # The cart takes hundreds of steps to drift off the track.
    exploration_fraction: 0.1
    exploration_final_eps: 0.05
    learning_rate: {start: 2.0e-3, end: 0}
    n_eval_episodes: 20
    eval_freq: 8_000
