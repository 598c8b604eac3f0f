"""The callbacks that a run adds to its Trainer, one for each job."""
