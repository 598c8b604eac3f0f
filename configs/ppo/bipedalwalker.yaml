# PPO on BipedalWalker-v3. Needs the extra `box2d`.
model:
  class_path: PPOModule
  init_args:
    env: BipedalWalker-v3
    total_timesteps: 4_000_000
    n_envs: 16
    n_steps: 256
    batch_size: 256
    net_arch: [128, 128]
    gamma: 0.98
    gae_lambda: 0.9
    ent_coef: 0.003
    learning_rate: {start: 4.0e-4, end: 0}
    # A few falls in a hundred decide the mean, so it takes many episodes to rank two policies.
    n_eval_episodes: 80
    eval_freq: 500_000
