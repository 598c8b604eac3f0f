# SAC as first published, on Pendulum-v1.
model:
  class_path: SACModule
  init_args:
    env: Pendulum-v1
    total_timesteps: 20_000
    net_arch: [64, 64]
    activation: relu
    learning_rate: 1.0e-3
    gamma: 0.99
    tau: 0.005
    n_steps: 1
    policy_delay: 1
    batch_norm: false
    layer_norm: false
    normalize_observations: false
    normalize_rewards: false
