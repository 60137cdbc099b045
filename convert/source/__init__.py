"""Checkpoints, wherever and however they are stored, as tensors that can be read by rows."""
