# PPO on Pendulum-v1.
model:
  class_path: PPOModule
  init_args:
    env: Pendulum-v1
    total_timesteps: 150_000
    n_steps: 256
    batch_size: 256
    activation: relu
    gamma: 0.98
    gae_lambda: 0.85
    learning_rate: {start: 2.0e-3, end: 0}
    # Returns depend mostly on where the pendulum starts, so it takes many to rank two policies.
    n_eval_episodes: 100
    n_eval_envs: 100
    eval_freq: 50_000
