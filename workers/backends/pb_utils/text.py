def text(name: object) -> str:
    """Triton takes bytes wherever it takes a string, and a name that is read from a tensor is bytes."""
    return name.decode(errors="replace") if isinstance(name, bytes) else str(name)
