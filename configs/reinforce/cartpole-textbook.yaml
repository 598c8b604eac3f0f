# Plain REINFORCE on CartPole-v1: one layer of 64, one episode an update, no baseline.
model:
  class_path: REINFORCEModule
  init_args:
    env: CartPole-v1
    total_episodes: 1_000
    total_timesteps: 500_000  # As many as 1,000 episodes can take.
    n_envs: 1
    episodes_per_update: 1
    net_arch: [64]
    activation: relu
    layer_norm: false
    normalize_observations: false
    normalize_rewards: false
    learning_rate: 1.0e-3
    gamma: 0.99
    max_grad_norm: null
    normalize_returns: true
    baseline: false
    ent_coef: 0
    log_freq: 1  # A point on the curves for every episode.
