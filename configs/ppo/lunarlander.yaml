# PPO on LunarLander-v3. Needs the extra `box2d`.
model:
  class_path: PPOModule
  init_args:
    env: LunarLander-v3
    total_timesteps: 300_000
    n_envs: 16
    n_steps: 128
    batch_size: 256
    gamma: 0.995
    gae_lambda: 0.97
    ent_coef: 0.005
    learning_rate: {start: 1.5e-3, end: 0}
    n_eval_episodes: 20
    eval_freq: 30_000
