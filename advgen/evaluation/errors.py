"""The ways in which an evaluation stops."""


class InputError(ValueError):
    """A model or data that cannot be used as given. The message names the cause and the fix."""


class InadmissibleAttack(RuntimeError):
    """An attack returned images that its threat model does not allow."""
