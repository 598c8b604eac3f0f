# SAC with its defaults on HalfCheetah-v5. Needs the extra `mujoco`.
model:
  class_path: SACModule
  init_args:
    env: HalfCheetah-v5
    total_timesteps: 100_000
