"""Changes to process-wide settings, for calls that may overlap."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack


class SharedSetting:
    """A context that the first call to arrive enters, and the last to leave exits, on any threads.

    If each call saved and restored a process-wide setting for itself, the first to leave would undo
    it under the others, and the last would "restore" the value that the first had set.
    """

    def __init__(self, change: Callable[[], AbstractContextManager[object]]) -> None:
        self._change = change
        self._undo = ExitStack()
        self._lock = threading.Lock()
        self._holders = 0

    def __enter__(self) -> None:
        with self._lock:
            if self._holders == 0:
                self._undo.enter_context(self._change())
            self._holders += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._holders -= 1
            if self._holders == 0:
                self._undo.close()
