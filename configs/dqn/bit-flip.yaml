# DQN with hindsight flips 15 bits. Run it in the folder `examples`, which has the environment.
model:
  class_path: DQNModule
  init_args:
    env: bit_flip:BitFlip
    total_timesteps: 30_000
    hindsight: true
    gamma: 0.9
    net_arch: [256]
    info_keys: [is_success]
