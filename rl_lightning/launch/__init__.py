"""From configs, flags and checkpoints to a module and a Trainer that are ready to run."""
