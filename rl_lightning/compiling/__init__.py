"""Quicker ways to run PyTorch code, with the same results. Nothing here knows of RL."""
