# SAC with its defaults on Pendulum-v1.
model:
  class_path: SACModule
  init_args:
    env: Pendulum-v1
    total_timesteps: 5_000
    n_eval_episodes: 20
    eval_freq: 500
