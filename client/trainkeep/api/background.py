"""A thread that runs background tasks in order.

Not a ThreadPoolExecutor: that refuses work, and joins its threads, before `atexit` handlers run,
and a session may be closed by one.
"""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from typing import Any


class Background:
    def __init__(self, name: str) -> None:
        self._chores: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]
        self._chores = queue.SimpleQueue()
        self._newest: Future[Any] | None = None
        threading.Thread(target=self._work, name=name, daemon=True).start()

    def submit(self, chore: Callable[[], Any]) -> "Future[Any]":
        self._newest = future = Future[Any]()
        self._chores.put((chore, future))
        return future

    def drain(self, timeout: float | None = None) -> bool:
        """Wait for what was submitted so far, and say whether it is done."""
        return self._newest is None or bool(wait([self._newest], timeout).done)

    def stop(self) -> None:
        self._chores.put(None)

    def _work(self) -> None:
        while item := self._chores.get():
            chore, future = item
            try:
                announce = partial(future.set_result, chore())
            except BaseException as error:
                announce = partial(future.set_exception, error)
            # They may hold a copy of the whole model. Free it before the waiter goes on, since
            # torch aborts a process that exits while another thread is freeing a tensor.
            del item, chore
            announce()
