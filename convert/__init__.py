"""Hugging Face checkpoints to GGUF in one pass. `__init__.pyi` lists the whole public interface."""

import sys

import lazy_loader

__version__ = "0.1.0"

# Names are imported on first use, so that a command's help appears at once.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

# A pickle names the module that held its class. Those of earlier releases now lead to this package.
_FORMER_MODULES = """
    calibration.importance check check.evaluate_results check.inspection check.restoring check.results editing
    editing.changes editing.rewriting plans progress sharding sizing sizing.results
""".split()  # noqa: SIM905
sys.modules.update({f"{__name__}.{name}": sys.modules[__name__] for name in _FORMER_MODULES})
