# DQN on CartPole-v1.
model:
  class_path: DQNModule
  init_args:
    env: CartPole-v1
    total_timesteps: 60_000
    n_envs: 8
    train_freq: 1
    gamma: 0.995
    n_steps: 5
    exploration_fraction: 0.05
    n_eval_episodes: 20
    eval_freq: 4_000
