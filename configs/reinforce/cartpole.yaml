# REINFORCE on CartPole-v1, with a baseline and eight episodes an update.
model:
  class_path: REINFORCEModule
  init_args:
    env: CartPole-v1
    total_timesteps: 250_000
    layer_norm: true
    gamma: 0.995
    n_eval_episodes: 20
    eval_freq: 25_000
