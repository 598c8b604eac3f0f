"""What runs around an algorithm: updates, compiling, evaluation, curves, saving, stopping."""
