"""Bytes that a person saved, as text."""


def decode(data: bytes) -> str | None:
    """Read UTF-8, UTF-16 or Windows-1252. Guessing more freely misreads short files."""
    from charset_normalizer import from_bytes

    match = from_bytes(data, cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
    return None if match is None else str(match)
