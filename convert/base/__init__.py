"""Plumbing that knows no model: the system, threads, files, sizes, notes and progress."""
