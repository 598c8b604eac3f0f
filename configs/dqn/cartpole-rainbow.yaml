# DQN on CartPole-v1, with all six switches on.
model:
  class_path: DQNModule
  init_args:
    env: CartPole-v1
    total_timesteps: 60_000
    n_envs: 8
    train_freq: 1
    batch_size: 64
    gamma: 0.995
    learning_rate: {start: 2.0e-3, end: 0}
    n_eval_episodes: 20
    double: true
    dueling: true
    prioritized: true
    n_steps: 3
    noisy: true
    distributional: true
    n_quantiles: 16
