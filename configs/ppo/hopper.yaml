# PPO on Hopper-v5. Needs the extra `mujoco`.
model:
  class_path: PPOModule
  init_args:
    env: Hopper-v5
    total_timesteps: 800_000
    n_steps: 256
    gamma: 0.995
    gae_lambda: 0.95
    ent_coef: 0.005  # With less exploring, it learns to stand still.
    learning_rate: {start: 4.0e-4, end: 1.0e-4}
    eval_freq: 50_000
