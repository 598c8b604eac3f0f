# Recurrent PPO on CartPole with its velocities hidden. Run it from the top of the checkout.
model:
  class_path: PPOModule
  init_args:
    env: benchmarks.hidden_velocity:make
    recurrent: true
    total_timesteps: 200_000
    n_envs: 16
    n_steps: 64
    batch_size: 256
    n_epochs: 6
    activation: tanh
    layer_norm: false
    ent_coef: 0
    learning_rate: {start: 2.0e-3, end: 0}
    n_eval_episodes: 20
    eval_freq: 25_000
