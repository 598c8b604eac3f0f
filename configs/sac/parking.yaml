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
    learning_rate: {start: 7e-4, end: 3e-5}
    batch_size: 256  # The simulator takes most of the time anyway.
    eval_freq: 20_000
