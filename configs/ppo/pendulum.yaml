# PPO on Pendulum-v1.
model:
  class_path: PPOModule
  init_args:
    env: Pendulum-v1
    total_timesteps: 100_000
    n_steps: 64
    gamma: 0.95
    gae_lambda: 0.9
    learning_rate: {start: 1.3e-3, end: 0}
    # Returns depend mostly on where the pendulum starts, so it takes many to rank two policies.
    n_eval_episodes: 50
    n_eval_envs: 50
    eval_freq: 16_000
