# DQN on MountainCar-v0.
model:
  class_path: DQNModule
  init_args:
    env: MountainCar-v0
    total_timesteps: 120_000
    n_envs: 8
    train_freq: 1
    gradient_steps: 4
    buffer_size: 30_000
    learning_rate: {start: 3.0e-3, end: 0}
    n_steps: 5
    exploration_fraction: 0.02
    # Values then take long to fall, so new states look better and get explored.
    normalize_rewards: false
    n_eval_episodes: 100
    n_eval_envs: 100
    eval_freq: 12_000
