"""The two ways in which a checkpoint can fail its architecture. Each argument is one problem."""


class ArchitectureError(ValueError):
    def __str__(self) -> str:
        return "\n".join(map(str, self.args))


class Mismatch(ArchitectureError):
    """The config is malformed, or the tensors are not those that it describes."""


class Refused(ArchitectureError):
    """The model may be sound, but we do not know it, or llama.cpp would not compute it."""
