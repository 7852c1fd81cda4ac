"""A model provider on loopback that enforces limits, plays faults and keeps its own books.

It is the judge of the rest of Sluiceway, so it imports none of it.
"""

from .books import Record, Totals
from .presets import PRESETS
from .process import SimulatorProcess
from .server import Simulator, serve
from .steps import Answer, Raw, Step, ToolCall, Usage

__all__ = [
    "PRESETS",
    "Answer",
    "Raw",
    "Record",
    "Simulator",
    "SimulatorProcess",
    "Step",
    "ToolCall",
    "Totals",
    "Usage",
    "serve",
]
