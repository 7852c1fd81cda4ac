"""Many callers and one thread: what arrives while a group is under way becomes the next group."""

import asyncio
import logging
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

log = logging.getLogger(__name__)

Item = TypeVar("Item")
Result = TypeVar("Result")
# Takes many items and gives a result, or an error as a value, for each.
Operation = Callable[[list[Item]], Sequence[Result | Exception]]

MAX_ITEMS = 200
MANY = 20  # Items enough that a group's fixed cost is small beside theirs.
MAX_BYTES = 8_000_000  # A group ends with the item that takes it past this.


class _Entry(NamedTuple):
    operation: Operation[Any, Any]
    item: Any
    future: asyncio.Future[Any] | None
    size: int = 0


class Coalescer:
    """Runs many callers' items in groups on one thread, each operation's in the order given.

    It lets a group grow until `linger()` seconds after the last began, unless it is large already.
    """

    def __init__(
        self, name: str, linger: Callable[[], float] = lambda: 0, max_items: int = MAX_ITEMS
    ) -> None:
        self._linger, self._max_items = linger, max_items
        # A Queue takes a lock for each entry, and a SimpleQueue blocks the process if gevent
        # patches it only after our import.
        self._entries: deque[_Entry | None] = deque()
        self._has_entries = threading.Event()
        self._thread = threading.Thread(target=self._work, name=name, daemon=True)
        self._thread.start()

    def call(
        self, operation: Operation[Item, Result], item: Item, size: int = 0
    ) -> asyncio.Future[Result]:
        future: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._put(_Entry(operation, item, future, size))
        return future

    def send(self, operation: Operation[Item, Any], item: Item) -> None:
        """From any thread, without waiting. For work whose failure is made up for elsewhere."""
        self._put(_Entry(operation, item, None))

    def close(self, timeout: float = 5) -> None:
        self._put(None)
        self._thread.join(timeout)

    def _put(self, entry: _Entry | None) -> None:
        self._entries.append(entry)
        if not self._has_entries.is_set():
            self._has_entries.set()

    def _work(self) -> None:
        while self._run_next_group():
            pass

    def _run_next_group(self) -> bool:
        """Run the items that have arrived, and return False if `close` has been called.

        This is a method of its own so that an idle thread keeps no large item in memory.
        """
        taken = list(self._take())
        groups: defaultdict[Operation[Any, Any], list[_Entry]] = defaultdict(list)
        for entry in filter(None, taken):
            groups[entry.operation].append(entry)
        next_at = time.monotonic() + self._linger()
        for operation, entries in groups.items():
            _deliver(entries, _run(operation, [entry.item for entry in entries]))
        if (seconds := next_at - time.monotonic()) > 0 and len(self._entries) < MANY:
            time.sleep(seconds)
        return all(taken)

    def _take(self) -> Iterator[_Entry | None]:
        while not self._entries:
            self._has_entries.wait()
            self._has_entries.clear()
        size = 0
        for _ in range(self._max_items):
            yield (entry := self._entries.popleft())
            size += entry.size if entry else 0
            if size >= MAX_BYTES or not self._entries:
                return


def _run(operation: Operation[Any, Any], items: list[Any]) -> Sequence[Any]:
    try:
        return operation(items)
    except Exception as error:  # noqa: BLE001 - It goes to the one caller whose item caused it.
        if len(items) == 1:
            return [error]
        log.warning("A group commit failed with %s; trying it row by row", type(error).__name__)
        return [_run(operation, [item])[0] for item in items]


def _deliver(entries: list[_Entry], results: Sequence[Any]) -> None:
    by_loop = defaultdict(list)
    for entry, result in zip(entries, results, strict=True):
        if entry.future:
            by_loop[entry.future.get_loop()].append((entry.future, result))
    for loop, awaited in by_loop.items():
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(_resolve, awaited)


def _resolve(awaited: list[tuple[asyncio.Future[Any], Any]]) -> None:
    for future, result in awaited:
        if future.cancelled():
            continue
        if isinstance(result, Exception):
            future.set_exception(result)
        else:
            future.set_result(result)
