# SAC with its defaults on LunarLanderContinuous-v3. Needs the extra `box2d`.
model:
  class_path: SACModule
  init_args:
    env: LunarLanderContinuous-v3
    total_timesteps: 50_000
    n_eval_episodes: 20
    eval_freq: 5_000
