"""Imports of the optional dependencies."""

import importlib
import importlib.util
from typing import Any

from ggufsmith.errors import UnsupportedError

_EXTRAS = {
    "torch": "torch",
    "transformers": "torch",
    "threadpoolctl": "torch",
    "jiter": "torch",
    "pyarrow": "parquet",
    "matplotlib": "plot",
    "ray": "ray",
}


def require(module: str, feature: str) -> Any:
    """The module, or an error that says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        extra = _EXTRAS.get(package)
        fix = f"ggufsmith's `{extra}` extra, or `pip install {package}`" if extra else "it with pip"
        raise UnsupportedError(f"{feature} needs {package} ({error}). Install {fix}.") from error


def require_installed(package: str, feature: str) -> None:
    """The same error, without the cost of an import that would succeed."""
    if importlib.util.find_spec(package) is None:
        require(package, feature)
