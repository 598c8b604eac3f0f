# DQN on Atari with all six switches, in Rainbow's settings. Needs the extra `atari`.
model:
  class_path: DQNModule
  init_args:
    env: PongNoFrameskip-v4
    total_timesteps: 10_000_000
    buffer_size: 1_000_000
    batch_size: 32
    learning_starts: 20_000
    train_freq: 4
    target_update_interval: 8_000
    learning_rate: 6.25e-5
    optimizer: {class_path: torch.optim.Adam, init_args: {eps: 1.5e-4, fused: true}}
    net_arch: [512]  # A hidden layer for each dueling stream, and for the noise.
    layer_norm: false
    normalize_rewards: false
    double: true
    dueling: true
    prioritized: true
    priority_alpha: 0.5
    n_steps: 3
    noisy: true
    distributional: true
    n_quantiles: 51
    eval_freq: 250_000
