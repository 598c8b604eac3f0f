# SAC with hindsight on FetchReach. Needs `pip install gymnasium-robotics "mujoco<4"`.
model:
  class_path: SACModule
  init_args:
    env: gymnasium_robotics:FetchReach-v4
    total_timesteps: 10_000
    hindsight: true
    info_keys: [is_success]
