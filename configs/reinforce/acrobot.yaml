# REINFORCE on Acrobot-v1.
model:
  class_path: REINFORCEModule
  init_args:
    env: Acrobot-v1
    total_timesteps: 500_000
    activation: relu
    layer_norm: true
    n_eval_episodes: 100
    eval_freq: 100_000
