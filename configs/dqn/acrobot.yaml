# DQN on Acrobot-v1.
model:
  class_path: DQNModule
  init_args:
    env: Acrobot-v1
    total_timesteps: 100_000
    n_envs: 8
    train_freq: 1
    gradient_steps: 2
    gamma: 0.98
    dueling: true  # Without it, some seeds take very long to swing up for the first time.
    target_update_interval: 100
    exploration_fraction: 0.07
    exploration_final_eps: 0.05
    learning_rate: {start: 2.8e-3, end: 0}
    n_eval_episodes: 20
    eval_freq: 10_000
