# SAC with its defaults on Hopper-v5. Needs the extra `mujoco`.
model:
  class_path: SACModule
  init_args:
    env: Hopper-v5
    total_timesteps: 100_000
