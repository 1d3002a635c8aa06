"""End a command in good order on Ctrl-C and SIGTERM."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator


class Terminated(BaseException):
    """Like Ctrl-C, this passes every handler of errors and closes what is open."""


_STOPS: dict[int, type[BaseException]] = {signal.SIGINT: KeyboardInterrupt, signal.SIGTERM: Terminated}


@contextlib.contextmanager
def stoppable() -> Iterator[None]:
    """Turn the first Ctrl-C or SIGTERM into an exception. Any later one ends the process at once."""
    numbers = [number for number in _STOPS if signal.getsignal(number) != signal.SIG_IGN]

    def handle(handler: Callable[[int, object], None] | signal.Handlers) -> None:
        for number in numbers:
            signal.signal(number, handler)

    def stop(number: int, _: object) -> None:
        def on_ignored(ignored: "sys.UnraisableHookArgs") -> None:
            """Python drops an exception that falls in a finaliser, so send the signal again.

            Other errors there come from objects that the signal left half made.
            """
            if ignored.exc_type is _STOPS[number]:
                handle(stop)
                threading.Timer(0.1, os.kill, (os.getpid(), number)).start()

        handle(signal.SIG_DFL)
        sys.unraisablehook = on_ignored
        raise _STOPS[number]

    handle(stop)
    try:
        yield
    finally:
        handle(signal.SIG_DFL)
