# PPO on LunarLanderContinuous-v3. Needs the extra `box2d`.
model:
  class_path: PPOModule
  init_args:
    env: LunarLanderContinuous-v3
    total_timesteps: 1_000_000
    n_envs: 16
    n_steps: 256
    batch_size: 256
    gamma: 0.995
    ent_coef: 0
    log_std_init: -0.5
    learning_rate: {start: 2.0e-3, end: 0}
    n_eval_episodes: 50
    eval_freq: 200_000
