"""The fields and tensors that families have in common."""
