"""The errors that users see."""


class InputError(ValueError):
    """Bad input. The message names the cause and the mend; a command prints it and exits 2."""
