"""Arguments that are text."""


def text(value: object, what: str) -> str:
    """Checks a text argument. Triton takes bytes too, and a name that is read from a tensor is bytes."""
    if isinstance(value, str):
        return str(value)
    if isinstance(value, bytes | bytearray):
        return value.decode(errors="replace")
    raise TypeError(f"{what} must be a str, not {type(value).__name__}")
