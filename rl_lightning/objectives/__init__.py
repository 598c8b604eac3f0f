"""Returns, advantages and losses: tensors in, tensors out."""
