# SAC with its defaults on Ant-v5. Needs the extra `mujoco`.
model:
  class_path: SACModule
  init_args:
    env: Ant-v5
    env_kwargs: {include_cfrc_ext_in_observation: false}  # As in the published results on v4.
    total_timesteps: 100_000
