# SAC with its defaults on Walker2d-v5. Needs the extra `mujoco`.
model:
  class_path: SACModule
  init_args:
    env: Walker2d-v5
    total_timesteps: 100_000
