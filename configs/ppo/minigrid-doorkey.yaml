# PPO on MiniGrid-DoorKey-5x5-v0, from its 7x7 view. Needs the extra `minigrid`.
model:
  class_path: PPOModule
  init_args:
    env: MiniGrid-DoorKey-5x5-v0
    wrappers: [minigrid.wrappers.ImgObsWrapper]  # Drops the mission's text.
    total_timesteps: 150_000
    n_envs: 16
    n_steps: 64
    batch_size: 256
    n_epochs: 4
    activation: tanh
    layer_norm: false
    # Until the first rewards, advantages are noise. This keeps the policy random meanwhile.
    ent_coef: {start: 0.05, end: 0, fraction: 0.7}
    learning_rate: {start: 1.0e-3, end: 0}
    n_eval_episodes: 20
    eval_freq: 25_000
