"""Decides everything about a conversion: types, names and offsets."""
