# PPO on LunarLander-v3. Needs the extra `box2d`.
model:
  class_path: PPOModule
  init_args:
    env: LunarLander-v3
    total_timesteps: 400_000
    n_envs: 16
    n_steps: 128
    batch_size: 256
    n_epochs: 10
    gamma: 0.995
    gae_lambda: 0.95
    ent_coef: 0.005
    learning_rate: {start: 3.0e-3, end: 0}
    n_eval_episodes: 20
    eval_freq: 40_000
