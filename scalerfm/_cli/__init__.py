"""The `scalerfm` command. Heavy imports wait until the arguments have been parsed."""

import sys
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from scalerfm._cli.arguments import parser
from scalerfm._cli.commands import Options
from scalerfm._cli.signals import Terminated, unwinding_on_signals

# What a bad table, path or setting raises. Anything else is our fault, and keeps its traceback.
_USER_ERRORS = (ValueError, TypeError, OSError, MemoryError, FloatingPointError, ImportError)


def main(arguments: Sequence[str] | None = None) -> int:
    options = vars(parser().parse_args(arguments))
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: _complain("warning", message)
        try:
            with unwinding_on_signals(), ExitStack() as stack:
                options["client"] = _client(options, stack)
                options.pop("run")(options)
        except _USER_ERRORS as error:
            _complain("error", error)
            return 1
        except Terminated as signal:
            return signal.exit_status
        except KeyboardInterrupt:
            return 130
    return 0


def _complain(kind: str, message: object) -> None:
    from scalerfm._io import without_secrets

    print(f"scalerfm: {kind}: {' '.join(without_secrets(message).split())}", file=sys.stderr)


def _client(options: Options, stack: ExitStack) -> Any:
    workers = options.pop("workers", None)
    scheduler = options.pop("scheduler", None)
    if workers is None and scheduler is None:
        return None
    try:
        from distributed import Client
        from scalerfm_dask import local_client
    except ImportError as error:
        raise ImportError(
            "--workers and --scheduler need Dask. Install scalerfm's `dask` extra."
        ) from error
    if scheduler is not None:
        return stack.enter_context(Client(scheduler))
    return stack.enter_context(local_client(workers, options.get("n_jobs")))
