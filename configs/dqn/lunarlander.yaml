# DQN on LunarLander-v3. Needs the extra `box2d`.
model:
  class_path: DQNModule
  init_args:
    env: LunarLander-v3
    total_timesteps: 150_000
    n_envs: 8
    train_freq: 1
    gradient_steps: 2
    n_steps: 5
    exploration_fraction: 0.05
    n_eval_episodes: 20
    eval_freq: 15_000
