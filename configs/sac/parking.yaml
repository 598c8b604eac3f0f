# SAC with hindsight parks a car. Needs `pip install highway-env`.
model:
  class_path: SACModule
  init_args:
    env: highway_env:parking-v0
    total_timesteps: 100_000
    hindsight: true
    gamma: 0.95
    n_steps: 1
    info_keys: [is_success]
