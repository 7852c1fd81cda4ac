"""Server-sent events, from bytes cut anywhere."""


class EventSplitter:
    def __init__(self) -> None:
        self._line = bytearray()
        self._data: list[bytes] = []
        self._after_cr = False

    def feed(self, chunk: bytes) -> list[bytes]:
        """The data of each event that this chunk completes."""
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        events = []
        for piece in chunk.splitlines(keepends=True):
            self._line += piece
            if piece.endswith((b"\n", b"\r")) and (event := self._end_line()):
                events.append(event)
        return events

    def flush(self) -> list[bytes]:
        """A last event that has no blank line after it."""
        self._after_cr = False
        return self.feed(b"\n\n")

    def _end_line(self) -> bytes:
        line = bytes(self._line).removeprefix(b"\xef\xbb\xbf").rstrip(b"\r\n")
        self._line.clear()
        if not line:
            event, self._data = b"\n".join(self._data).strip(), []
            return event
        name, _, value = line.partition(b":")
        if name == b"data":
            self._data.append(value)
        elif name == b"error":  # Older llama.cpp.
            self._data.append(b'{"error":%b}' % value)
        return b""
