# DQN on Acrobot-v1.
model:
  class_path: DQNModule
  init_args:
    env: Acrobot-v1
    total_timesteps: 70_000
    n_envs: 8
    train_freq: 1
    gradient_steps: 2
    n_steps: 5
    exploration_fraction: 0.1
    n_eval_episodes: 20
    eval_freq: 10_000
