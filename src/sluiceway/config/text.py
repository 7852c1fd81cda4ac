"""Bytes that a person saved, as text."""

import io


def encoding_of(data: bytes) -> str | None:
    """UTF-8, UTF-16 or Windows-1252. Guessing more freely misreads short files."""
    from charset_normalizer import from_bytes

    match = from_bytes(
        data,
        cp_isolation=["utf_8", "utf_16", "cp1252"],
        preemptive_behaviour=False,  # Or a prompt that mentions `charset=` would decide.
    ).best()
    return None if match is None else match.encoding


def decode(data: bytes) -> str:
    """The text, with plain line ends and no byte order mark."""
    if (encoding := encoding_of(data)) is None:
        raise ValueError("it is not text that we can read; save it as UTF-8")
    return io.TextIOWrapper(io.BytesIO(data), encoding).read().removeprefix("\ufeff")
