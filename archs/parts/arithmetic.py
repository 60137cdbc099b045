"""Elementwise changes that llama.cpp expects to have been made to the weights."""

from functools import partial

import numpy as np
from numpy.typing import NDArray

from ggufsmith.archs.view import View

Floats = NDArray[np.float32]


def _add(amount: float, values: Floats) -> Floats:
    return values + np.float32(amount)


def _multiply(factor: float, values: Floats) -> Floats:
    return values * np.float32(factor)


def _negative_exp(values: Floats) -> Floats:
    # In double precision, so that the result does not depend on the CPU. The packer reports an overflow.
    with np.errstate(over="ignore"):
        return (-np.exp(values.astype(np.float64))).astype(np.float32)


def _log_of_negative(values: Floats) -> Floats:
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.log(-values.astype(np.float64)).astype(np.float32)


def plus_one(view: View) -> View:
    """For norms that transformers applies as `1 + weight`."""
    return view.map(partial(_add, 1.0), partial(_add, -1.0))


def times(view: View, factor: float) -> View:
    return view if factor == 1 else view.map(partial(_multiply, factor), partial(_multiply, 1 / factor))


def negative_exp(view: View) -> View:
    return view.map(_negative_exp, _log_of_negative)
