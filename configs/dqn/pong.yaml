# DQN on Pong in minutes on a CPU, from 42x42 frames through a small CNN. Needs the extra `atari`.
model:
  class_path: DQNModule
  init_args:
    env: PongNoFrameskip-v4
    env_kwargs: {img_height: 42, img_width: 42}
    total_timesteps: 400_000
    n_envs: 8
    normalize_pixels: true
    conv_arch: [[16, 4, 2], [32, 3, 2], [32, 3, 2]]
    net_arch: [256]
    layer_norm: true
    buffer_size: 100_000
    batch_size: 64
    learning_starts: 10_000
    train_freq: 1
    target_update_interval: 1_000
    learning_rate: {start: 5.0e-4, end: 5.0e-5}
    exploration_fraction: 0.1
    exploration_final_eps: 0.01
    dueling: true
    prioritized: true
    n_steps: 3
    distributional: true
    n_quantiles: 8
    eval_freq: 0
