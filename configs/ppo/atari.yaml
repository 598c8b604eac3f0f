# PPO on Atari, with the usual settings. Choose the game with --model.env. Needs the extra `atari`.
model:
  class_path: PPOModule
  init_args:
    env: BreakoutNoFrameskip-v4
    total_timesteps: 10_000_000
    n_envs: 8
    n_steps: 128
    batch_size: 256
    n_epochs: 4
    gae_lambda: 0.95
    learning_rate: {start: 2.5e-4, end: 0}
    clip_range: {start: 0.1, end: 0}
    ent_coef: 0.01
    normalize_rewards: false
    eval_freq: 250_000
    eval_deterministic: false  # A greedy policy may never launch the next ball.
