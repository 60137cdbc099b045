"""Runs a model in transformers, one layer at a time."""
