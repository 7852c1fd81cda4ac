"""Standard error, and the words for figures."""

from decimal import Decimal

from rich.console import Console
from rich.text import Text

from sluiceway.cli.reports.figures import visible


class Screen:
    def __init__(self) -> None:
        self.console = Console(stderr=True, highlight=False)

    def say(self, line: str, style: str = "") -> None:
        """Never wrapped, so that a command in it can be copied."""
        self.console.print(plain(line, style), soft_wrap=True)

    def warn(self, line: str) -> None:
        self.say(line, "yellow")


def plain(text: str, style: str = "") -> Text:
    """Users' and providers' words stay text: no markup, and no orders to the terminal."""
    return Text(visible(text), style)


def dollars(usd: Decimal) -> str:
    """Cents, or as many places as a small sum needs for three digits."""
    places = max(2, 2 - usd.adjusted()) if usd else 2
    whole, fraction = f"{usd:,.{places}f}".split(".")
    return f"${whole}.{fraction.rstrip('0').ljust(2, '0')}"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours:,} h {minutes} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"
