# DQN on Taxi, with its action masks.
model:
  class_path: DQNModule
  init_args:
    env: Taxi  # The newest version that Gymnasium has.
    total_timesteps: 150_000
    n_envs: 8
    train_freq: 1
    n_steps: 1  # Longer targets would count the detours of random actions.
    gamma: 0.95
    exploration_fraction: 0.3
    exploration_final_eps: 0.1
    learning_rate: {start: 2.0e-3, end: 0}
    n_eval_episodes: 100
    n_eval_envs: 100
    eval_freq: 50_000
