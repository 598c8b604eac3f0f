# PPO on CartPole-v1, which is what `fit` runs with no arguments.
model:
  class_path: PPOModule
  init_args:
    env: CartPole-v1
    total_timesteps: 40_000
    n_envs: 32
    n_steps: 32
    batch_size: 512
    n_epochs: 12
    ent_coef: 0.005
    learning_rate: {start: 3.0e-3, end: 0}
    n_eval_episodes: 20
