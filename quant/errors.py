"""The kinds of ggufsmith's errors that callers tell apart. They know the tensor's name, and add it."""

from ggufsmith.errors import UnsupportedError, WeightError


class NonFiniteError(WeightError):
    """A value is a NaN or an infinity."""


class RangeError(WeightError):
    """A value, or a block's scale, overflows the 16-bit float that must hold it."""


class ShapeError(UnsupportedError, ValueError):
    """Matrices have a shape or a type that a layout, or the engine, cannot take."""
