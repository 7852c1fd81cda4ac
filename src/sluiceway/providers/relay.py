"""Streamed text on its way to a reader."""

from sluiceway.providers.base import OnText
from sluiceway.providers.scrub import well_formed


class Relay:
    """Passes on whole characters only, and keeps exactly what it passed on."""

    def __init__(self, on_text: OnText) -> None:
        self._on_text = on_text
        self._sent: list[str] = []
        self._half = ""  # A server may cut between the two escapes of one emoji.

    def add(self, text: str) -> None:
        text, self._half = self._half + text, ""
        if "\ud800" <= text[-1:] <= "\udbff":
            text, self._half = text[:-1], text[-1]
        self._send(text)

    def so_far(self) -> str:
        return "".join(self._sent)

    def complete(self, whole: str) -> None:
        """Pass on whatever the final text has beyond the pieces."""
        if whole.startswith(sent := self.so_far()):
            self._half = ""
            self._send(whole[len(sent) :])

    def close(self) -> str:
        self._send(self._half)
        return self.so_far()

    def _send(self, text: str) -> None:
        if text:
            self._sent.append(well_formed(text))
            self._on_text(self._sent[-1])
