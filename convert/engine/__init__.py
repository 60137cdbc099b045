"""Our CPU engine for the routed experts of a GGUF file."""
