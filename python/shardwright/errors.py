"""The errors that users see."""


class InputError(ValueError):
    """Bad input. The message names the cause and the mend; a command prints it and exits 2."""


class CommError(RuntimeError):
    """Another rank failed, fell silent, or did something else than this one."""
