"""DQN, REINFORCE and PPO, each a LightningModule over one base class."""
