"""The progress bar of `map` and `embed`."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

REDRAW_S = 0.2


@contextmanager
def progress_bar(total: int, shown: bool) -> Iterator[Callable[[], object]]:
    if not shown:
        yield lambda: None
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from sluiceway.runs.progress import notebook_output

    console = Console(stderr=True)
    draw = notebook_output(console)
    bar = Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console)
    task, drawn_at = bar.add_task("Answers", total=total), 0.0

    def advance() -> None:
        nonlocal drawn_at
        bar.advance(task)
        if draw and (bar.finished or time.monotonic() - drawn_at > REDRAW_S):
            drawn_at = time.monotonic()
            draw(bar)

    with nullcontext() if draw else bar:
        yield advance
