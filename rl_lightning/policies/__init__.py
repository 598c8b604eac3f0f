"""Networks that turn observations into actions."""
