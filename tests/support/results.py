"""The public members of a result as plain data, which reads the same under every release."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np


def described(value):
    cls = type(value)
    if cls.__module__.startswith("ggufsmith") and not isinstance(value, str):
        names = [name for name in dir(value) if not name.startswith("_")]
        members = {name: member for name in names if not callable(member := getattr(value, name))}
        return {"class": cls.__name__, **described(members)}
    if isinstance(value, Mapping):
        return {str(key): described(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [described(item) for item in value]
    if isinstance(value, np.ndarray):
        return f"{value.dtype} {value.shape} {hashlib.sha256(value.tobytes()).hexdigest()}"
    if isinstance(value, np.generic):
        return f"{value.dtype} {value.item()}"
    return value.as_posix() if isinstance(value, Path) else value
