"""Runs text through a model one layer at a time, and uses what its matrices see to round them better."""
