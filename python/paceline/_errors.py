"""What the functions raise. The text is the command's own message."""


class InputError(ValueError):
    """The settings, the data or the model cannot be used."""

    __module__ = "paceline"


class RunError(RuntimeError):
    """Something has failed that the input is not to blame for."""

    __module__ = "paceline"
