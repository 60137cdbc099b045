"""Recipes: readable rules that give each tensor of a file its type."""
