"""Ending a command on SIGTERM as on Ctrl-C, so that its scratch files and its workers go with it."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# From `docker stop` or a scheduler, and from a terminal that closes. Windows lacks the second.
_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


class Terminated(KeyboardInterrupt):
    """A signal has asked the process to end."""

    def __init__(self, number: int) -> None:
        self.exit_status = 128 + number  # as a shell reports it


@contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """Within the block, those signals raise `Terminated`. One that `nohup` ignores stays ignored."""
    may_handle = threading.current_thread() is threading.main_thread()
    fatal = [each for each in _SIGNALS if may_handle and signal.getsignal(each) is signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, _terminate)
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


def _terminate(number: int, _: object) -> None:
    """`timeout` sends its signal twice, and the second must not cut the tidying short."""
    error = sys.exception()
    while error is not None and not isinstance(error, Terminated):
        error = error.__context__
    if error is None:
        raise Terminated(number)
