"""From a loss to changed weights."""
