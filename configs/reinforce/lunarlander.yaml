# REINFORCE on LunarLander-v3. Needs the extra `box2d`.
model:
  class_path: REINFORCEModule
  init_args:
    env: LunarLander-v3
    total_timesteps: 1_500_000
    n_envs: 4
    activation: relu
    layer_norm: true
    learning_rate: {start: 6.0e-3, end: 0}
    n_eval_episodes: 20
    eval_freq: 100_000
