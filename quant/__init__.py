"""Block formats and their kernels. Nothing here knows about checkpoints or files."""
