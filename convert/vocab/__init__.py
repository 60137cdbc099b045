"""Tokenizers, special tokens and chat templates, to GGUF keys and back."""
