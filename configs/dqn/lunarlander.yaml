# DQN on LunarLander-v3. Needs the extra `box2d`.
model:
  class_path: DQNModule
  init_args:
    env: LunarLander-v3
    total_timesteps: 300_000
    n_envs: 8
    train_freq: 1
    gradient_steps: 2
    gamma: 0.995
    n_steps: 10
    dueling: true
    exploration_fraction: 0.05
    # One crash costs as much as a landing earns, so it takes many episodes to rank two policies.
    n_eval_episodes: 50
    n_eval_envs: 50
    eval_freq: 40_000
