"""What the packers raise. Their callers know the tensor's name, and add it."""


class QuantError(ValueError):
    """An array cannot be stored in, or read from, the type asked for."""


class NonFiniteError(QuantError):
    """A value is a NaN or an infinity."""


class RangeError(QuantError):
    """A value, or a block's scale, overflows the 16-bit float that must hold it."""
