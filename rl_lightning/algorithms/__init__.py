"""DQN, REINFORCE, PPO and SAC, each a LightningModule over one base class."""
