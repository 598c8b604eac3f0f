"""What a run is turned into: plots, recordings and exported policies. No Lightning."""
