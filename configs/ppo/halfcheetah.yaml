# PPO on HalfCheetah-v5. Needs the extra `mujoco`.
model:
  class_path: PPOModule
  init_args:
    env: HalfCheetah-v5
    total_timesteps: 995_000  # The last rollout ends short of a million.
    n_steps: 256
    batch_size: 256
    net_arch: [128, 128]
    gamma: 0.98
    gae_lambda: 0.9
    ent_coef: 0.005  # Without it, the noise dies away early and the gait stops improving.
    log_std_init: -1
    learning_rate: {start: 3.0e-4, end: 0}
    # It falls over in some episodes, so it takes many to rank two policies.
    n_eval_episodes: 40
    eval_freq: 250_000
