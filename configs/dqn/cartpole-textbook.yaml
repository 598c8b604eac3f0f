# Plain DQN on CartPole-v1: two layers of 64, MSE, a hard target sync, no extensions.
model:
  class_path: DQNModule
  init_args:
    env: CartPole-v1
    total_timesteps: 200_000
    n_envs: 1
    net_arch: [64, 64]
    activation: relu
    layer_norm: false
    normalize_observations: false
    normalize_rewards: false
    loss: mse
    double: false
    n_steps: 1
    learning_rate: {start: 2.3e-3, end: 0}  # At a constant rate, it keeps forgetting.
    gamma: 0.99
    max_grad_norm: null
    buffer_size: 50_000
    batch_size: 64
    learning_starts: 1_000
    train_freq: 4
    gradient_steps: 1
    target_update_interval: 250
    tau: 1.0
    exploration_initial_eps: 1.0
    exploration_final_eps: 0.05
    exploration_fraction: 0.1
