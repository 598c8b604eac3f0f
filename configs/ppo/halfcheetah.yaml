# PPO on HalfCheetah-v5. Needs the extra `mujoco`.
model:
  class_path: PPOModule
  init_args:
    env: HalfCheetah-v5
    total_timesteps: 500_000
    n_steps: 128
    batch_size: 256
    net_arch: [128, 128]
    gamma: 0.98
    gae_lambda: 0.9
    ent_coef: 0
    log_std_init: -1
    learning_rate: {start: 5.0e-4, end: 0}
    n_eval_episodes: 5
    eval_freq: 50_000
