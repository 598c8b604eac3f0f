"""The checkpoint file: writing it safely, reading it as data, and what it may import."""
