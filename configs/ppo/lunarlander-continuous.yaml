# PPO on LunarLanderContinuous-v3. Needs the extra `box2d`.
model:
  class_path: PPOModule
  init_args:
    env: LunarLanderContinuous-v3
    total_timesteps: 995_000  # The last rollout ends short of a million.
    n_envs: 16
    n_steps: 256
    batch_size: 256
    net_arch: [128, 128]
    gamma: 0.998  # With less foresight, it lands at once, off the centre.
    gae_lambda: 0.95
    ent_coef: 0.002
    log_std_init: -0.3
    learning_rate: {start: 7.0e-4, end: 0}
    n_eval_episodes: 30
    eval_freq: 332_000
