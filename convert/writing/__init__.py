"""Carries out planned work, and decides nothing."""
