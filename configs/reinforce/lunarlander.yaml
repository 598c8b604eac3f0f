# REINFORCE on LunarLander-v3. Needs the extra `box2d`.
model:
  class_path: REINFORCEModule
  init_args:
    env: LunarLander-v3
    total_timesteps: 2_990_000  # The last update ends short of three million.
    n_envs: 4
    episodes_per_update: 4  # A hovering lander plays long episodes, which leaves few updates.
    activation: relu
    layer_norm: true
    learning_rate: {start: 5.0e-3, end: 0}
    n_eval_episodes: 30
    eval_freq: 250_000
