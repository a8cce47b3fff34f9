"""What runs inside another stack, to record its tensors."""
