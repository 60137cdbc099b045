"""Hugging Face checkpoints to GGUF in one pass. `__init__.pyi` lists the whole public interface."""

import lazy_loader

__version__ = "0.1.0"

# Names are imported on first use, so that a command's help appears at once.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
