# DQN on Pong in minutes on a CPU, from 42x42 frames through a small CNN. Needs the extra `atari`.
model:
  class_path: DQNModule
  init_args:
    env: PongNoFrameskip-v4
    env_kwargs: {img_height: 42, img_width: 42}
    total_timesteps: 800_000
    reward_threshold: 19.5  # Most seeds stop here, long before the end.
    n_envs: 8
    normalize_pixels: true  # The ball is one faint pixel on a still court.
    conv_arch: [[16, 4, 2], [32, 3, 2], [32, 3, 2]]
    net_arch: [256]
    gamma: 0.98  # A point follows within some 30 steps of the stroke that decides it.
    buffer_size: 50_000
    batch_size: 64
    learning_starts: 10_000
    train_freq: 1
    target_update_interval: 500
    learning_rate: {start: 5.0e-4, end: 1.0e-4, fraction: 0.5}
    exploration_fraction: 0.025
    exploration_final_eps: 0.005
    normalize_rewards: false
    double: false
    dueling: true
    prioritized: true
    n_steps: 5
    distributional: true
    n_quantiles: 8
    eval_freq: 50_000
    n_eval_episodes: 16
