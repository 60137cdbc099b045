"""A checkpoint as GGUF sees it: metadata, and each tensor as a view."""
