# DQN on Atari, with the usual settings. Choose the game with --model.env. Needs the extra `atari`.
model:
  class_path: DQNModule
  init_args:
    env: PongNoFrameskip-v4
    total_timesteps: 10_000_000
    buffer_size: 1_000_000
    batch_size: 32
    learning_starts: 80_000
    train_freq: 4
    target_update_interval: 1_000
    learning_rate: 1.0e-4
    exploration_fraction: 0.1
    exploration_final_eps: 0.01
    normalize_rewards: false
    loss: huber
    double: false
    n_steps: 1
    eval_freq: 250_000
    eval_deterministic: false  # A greedy policy may never launch the next ball.
